"""Variables that the driver sets and that a worker must recognise."""

CUDA, HIP, ROCR = "CUDA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES"
MASKS = (CUDA, HIP, ROCR, "GPU_DEVICE_ORDINAL")

RANK_VARIABLES = frozenset(
    ("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT", *MASKS)
)

# For a fork server: the file in which it lists the folders that its host is to remove at the end.
LEFTOVERS_VARIABLE = "SHOAL_LEFTOVERS"

# For a worker: its NUMA nodes and their CPUs. `_worker/boot.py` has the name too.
BINDING_VARIABLE = "SHOAL_NUMA_BINDING"


def marks_of(run: str, host: int) -> dict[str, str | None]:
    """By which a killed agent's processes are known. Several hosts may share a kernel."""
    return {"SHOAL_RUN": run, "SHOAL_HOST": str(host) if host else None}
