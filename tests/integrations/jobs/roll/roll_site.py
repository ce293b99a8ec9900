"""What ROLL needs on a test host, beyond the stand-ins that all frameworks share."""

import os
import types

from after_import import after_import


@after_import("roll.distributed.scheduler.initialize")
def _only_join_ray(module):
    """If `ray status` failed, ROLL would start a Ray, and at its exit stop every Ray of the machine."""
    module.start_ray_cluster = lambda: False


@after_import("roll.utils.network_utils")
def _know_own_address(module):
    """ROLL's own looks for a route to a public address."""
    module.get_node_ip = lambda: os.environ["VLLM_HOST_IP"]


@after_import("roll.platforms.cuda")
def _run_on_the_cpu(module):
    """ROLL's platform for CPUs cannot place workers, so this is the one for CUDA."""
    import cuda_on_cpu as device

    def nothing(*_):
        return 0

    device.get_device_name = lambda: "in place of NVIDIA's"
    device.device_memory_used = device.reset_max_memory_cached = nothing
    device.memory = types.SimpleNamespace(
        _set_allocator_settings=nothing, max_memory_allocated=nothing, max_memory_reserved=nothing
    )
    device.random = types.SimpleNamespace(get_rng_state_all=list)
    module.CudaPlatform.__getattr__ = lambda _, name: getattr(device, name)
    module.CudaPlatform.clear_cublas_workspaces = nothing
