"""Makes the checkpoint engine as verl's trainer does, under settings and interfaces that it cannot take."""

import sys
from types import SimpleNamespace

import pytest
import verl

assert "shoal.integrations.verl.plugin" in sys.modules
assert "verl.checkpoint_engine" not in sys.modules

import hydra  # noqa: E402
from transformers import LlamaConfig  # noqa: E402
from verl.checkpoint_engine import CheckpointEngine, CheckpointEngineRegistry  # noqa: E402

import shoal  # noqa: E402
from shoal.integrations.verl import plugin  # noqa: E402

assert "shoal.integrations.vllm" not in sys.modules
hydra.initialize_config_dir(f"{verl.__path__[0]}/trainer/config", version_base=None)


def make(*settings, stored=None, rollout="colocated", **options):
    settings = [one.replace("@", "actor_rollout_ref.") for one in ("@rollout.name=vllm", *settings)]
    model = SimpleNamespace(model_config=SimpleNamespace(hf_config=LlamaConfig(**stored or {})))
    config = hydra.compose("ppo_trainer", settings).actor_rollout_ref
    plugin.worker_being_built.set(
        SimpleNamespace(config=config, actor=SimpleNamespace(engine=model), rollout=rollout)
    )
    return CheckpointEngineRegistry.new("shoal", bucket_size=1, **options)


def refused(cause):
    return pytest.raises(shoal.Error, match=cause)


with refused("set VERL_USE_EXTERNAL_MODULES=shoal.integrations.verl.plugin"):
    CheckpointEngineRegistry.new("shoal", bucket_size=1)
make("@model.lora_rank=8", "@model.lora.merge=True", "@model.mtp.enable=True", rollout=None, timeout=5)
with refused("takes only device and timeout, not rebuild_group"):
    make(rebuild_group=True)
with refused("engine_kwargs.shoal.device=cpu"):
    make(device="cpu")
make("@rollout.name=sglang", "@rollout.nnodes=1")
with refused("all engines are colocated.*\n  rollout.name=sglang"):
    make("@rollout.name=sglang")
with refused("model.lora_rank=8, unless you also set model.lora.merge=True"):
    make("@model.lora_rank=8", "@rollout.nnodes=1")
with refused(r"quantization.linear=FP8.*\n.*stored quantized"):
    make("@rollout.quantization.linear=FP8", stored={"quantization_config": {"quant_method": "fp8"}})
with refused(r"mtp.enable_rollout=True.*\n.*speculative_config"):
    drafter = "+@rollout.engine_kwargs.vllm.speculative_config.method=mtp"
    make("@model.mtp.enable=True", "@model.mtp.enable_rollout=True", drafter)

CheckpointEngine.send_weights = lambda self, tensors: None
CheckpointEngineRegistry.new("naive", bucket_size=1)
with refused("CheckpointEngine.send_weights does not take weights, global_steps"):
    make()
