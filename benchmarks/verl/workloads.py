"""What is timed. Each trial measures both, since its workers take long to import verl."""

from benchmarks.outcomes import Metric

SYSTEMS = ["shoal", "ray"]
WORKLOAD = "calls"
WORKERS = 4
BATCH_MIB = 64
METRICS = [
    Metric(f"Small call to {WORKERS} verl workers", "µs", rivals={"ray": 10}),
    Metric(f"{BATCH_MIB} MiB DataProto cut over {WORKERS} verl workers", "ms", rivals={"ray": 4}),
]
