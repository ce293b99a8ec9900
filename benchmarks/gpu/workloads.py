"""The workloads. On the CPU, which only tries out their code, they are tiny."""

from benchmarks.outcomes import Metric
from benchmarks.weights.models import GPT2, Transformer
from benchmarks.weights.workloads import Setup, Workload

DEVICE_VARIABLE = "BENCHMARK_DEVICE"  # tells each trial

CALL_KIB = 4, 1023, 1024, 16 << 10, 256 << 10  # a tensor is exported from 1 MiB
GRPO_PHASES = "sample", "train", "push"
TRL_ON_A_GPU = "trl-sdpa", "trl-continuous", "trl-vllm"
COLOCATED_TARGETS: dict[str, float | None] = {"device-copy": 0.8, "ipc-handles": 2}  # times their speed


def workloads_on(device: str) -> dict[str, Workload]:
    """Those whose names end in "staged" run with SHOAL_GPU_IPC=0."""
    large, small = (Transformer(2560, 32), GPT2) if device == "cuda" else (Transformer(64, 2),) * 2
    rivals: dict[str, float | None] = dict.fromkeys(COLOCATED_TARGETS)

    def push(how: str, model: Transformer, rivals: dict[str, float | None], targets: int = 1) -> Workload:
        title = f"Push {model.nbytes / 1e9:.2g} GB, {how}"
        return Workload([Metric(title, "ms")], Setup(model, targets=targets, device=device), rivals)

    def others(unit: str, *titles: str) -> Workload:
        return Workload([Metric(title, unit) for title in titles], Setup(device=device))

    return {
        "push": push("colocated", large, COLOCATED_TARGETS if device == "cuda" else rivals),
        "push-small": push("colocated", small, rivals),
        "push-reshard": push("to 2 tensor-parallel ranks", small, {}, targets=2),
        "push-staged": push("through host memory", small, {}),
        "calls": others("ms", *(f"Call with {size:,} KiB" for size in CALL_KIB)),
        "calls-staged": others("ms", *(f"Call with {size:,} KiB, through host memory" for size in CALL_KIB)),
        "grpo": others("ms", *(f"A step of GRPO: {phase}" for phase in GRPO_PHASES)),
        "offline": others("ms", "IQL: an update"),
        "grpo-long": Workload(
            [Metric("Whole GRPO steps with long answers, for 1,000 tokens", "ms")],
            Setup(device=device),
            dict.fromkeys(TRL_ON_A_GPU, 2 if device == "cuda" else None),
        ),
    }
