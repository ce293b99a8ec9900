"""NeMo-RL's own stand-ins, which every process of its job imports first."""

import json
import os
import sys
from importlib.machinery import ModuleSpec
from importlib.util import module_from_spec
from pathlib import Path

from after_import import after_import


def _empty(name):
    return sys.modules.setdefault(name, module_from_spec(ModuleSpec(name, None)))


for tracker in "mlflow", "swanlab":  # imported even when they are off
    _empty(tracker)
sys.modules["flash_attn"] = None  # this transformers fails on the other jobs' stand-in for it
if os.environ.get("JOB_WITHOUT_AUTOMODEL"):  # as in the first DTensor worker's own environment
    sys.modules["nemo_automodel"] = None


@after_import("nemo_rl.distributed.ray_actor_environment_registry")
def _run_all_workers_in_this_python(registry):
    for name in registry.ACTOR_ENVIRONMENT_REGISTRY:
        registry.ACTOR_ENVIRONMENT_REGISTRY[name] = sys.executable


@after_import("nemo_rl.utils.venvs")
def _never_run_uv(venvs):
    def refuse(*args, **kwargs):
        raise AssertionError(f"NeMo-RL is about to build an environment: {args} {kwargs}")

    venvs.create_local_venv = venvs.create_local_venv_on_each_node = refuse


@after_import("nemo_rl")
def _have_typed_dicts_as_on_python_3_13(_):
    """pydantic refuses those of 3.11."""
    import typing

    import typing_extensions

    typing.TypedDict = typing_extensions.TypedDict


@after_import("nemo_rl.utils.nvml")
def _name_devices_without_a_driver(nvml):
    nvml.get_device_uuid = lambda index: f"CPU-{os.getpid()}"


@after_import("nemo_rl.distributed.numa_utils")
def _bind_to_no_gpu(numa):
    numa.resolve_visible_gpu_id = lambda index: None


@after_import("nemo_rl.utils.logger")
def _note_figures(logger):
    """What NeMo-RL prints is rounded, and its trackers lose their last values in a crash."""
    stock = logger.Logger.log_metrics

    def log_metrics(self, metrics, step, prefix="", *args, **kwargs):
        numbers = {f"{prefix}/{name}": value for name, value in metrics.items() if isinstance(value, float)}
        with Path(os.environ["JOB_NOTES"], "metrics.jsonl").open("a") as notes:
            notes.write(json.dumps(numbers) + "\n")
        stock(self, metrics, step, prefix, *args, **kwargs)

    logger.Logger.log_metrics = log_metrics


class GlooGroup:
    """For the stock refit, in place of NeMo-RL's wrapper of NCCL."""

    def __init__(self, master_address, port, rank, world_size):
        from torch.distributed import TCPStore

        self.rank, self.world_size = rank, world_size
        self.store = TCPStore(master_address, port, world_size, is_master=rank == 0)

    def init_nccl_communicator(self, device, peer="nemo"):
        from pynccl_on_gloo import Communicator

        self.broadcast = Communicator(self).broadcast


_empty("nemo_rl.distributed.stateless_process_group").StatelessProcessGroup = GlooGroup
