"""Ways to set TRL up for speed, as fields of its `GRPOConfig`. docs/benchmarks.md says how each did."""

from typing import Any

_WEIGHTS = {"dtype": "bfloat16", "attn_implementation": "eager"}
_SDPA = _WEIGHTS | {"attn_implementation": "sdpa"}
_USUAL: dict[str, Any] = {
    "model_init_kwargs": _WEIGHTS,
    "bf16": False,  # autocast
    "gradient_checkpointing": False,
    "optim": "adamw_torch_fused",
    "per_device_train_batch_size": 4,
}
_CHANGES: dict[str, dict[str, Any]] = {
    "trl-eager": {},
    "trl-float32": {"model_init_kwargs": _WEIGHTS | {"dtype": "float32"}},
    "trl-autocast": {"model_init_kwargs": _WEIGHTS | {"dtype": "float32"}, "bf16": True},
    "trl-sdpa": {"model_init_kwargs": _SDPA},
    "trl-static": {"cache_implementation": "static"},
    "trl-continuous": {"model_init_kwargs": _SDPA, "use_transformers_continuous_batching": True},
    "trl-vllm": {"model_init_kwargs": _SDPA, "use_vllm": True},
    **{f"trl-batch-{size}": {"per_device_train_batch_size": size} for size in (1, 2, 8, 16)},
}
FASTEST_WAY = {"short": "trl-eager", "ragged": "trl-continuous"}  # what "trl" means in each workload
TRL_WAYS = {name: _USUAL | changes for name, changes in _CHANGES.items()}
