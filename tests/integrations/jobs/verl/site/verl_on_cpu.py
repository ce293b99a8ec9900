"""What verl needs of a GPU beyond what cpu_for_cuda gives it."""

import functools
import sys

from after_import import after_import

sys.modules["trl"] = None  # which verl does not need, and patches if it is there; the tests have a later one


@after_import("verl.plugin.platform.platform_cuda")
def _without_cuda_allocator(module):
    module.PlatformCUDA.set_allocator_settings = lambda *_: None
    module.PlatformCUDA.is_ipc_supported = lambda _: False  # so verl takes its own way by shared memory


@after_import("verl.utils.distributed")
def _one_backend(module):
    """It would name one for the CPU twice."""
    stock = module.initialize_global_process_group_ray
    module.initialize_global_process_group_ray = functools.partial(stock, backend="gloo")
