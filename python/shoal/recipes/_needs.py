"""Whether this installation can run a recipe."""

from importlib.util import find_spec

from shoal.recipes import BadInput


def require_extra(extra: str, *modules: str) -> None:
    """Raise `BadInput` unless all the modules are installed. Imports none of them."""
    if missing := [module for module in modules if find_spec(module) is None]:
        raise BadInput(f"missing {', '.join(missing)}. Run: pip install 'shoal[{extra}]'")


def require_device(device: str) -> None:
    """Raise `BadInput` unless torch can use it. The GPUs themselves may be on other hosts."""
    import torch

    if device == "cuda" and not (torch.version.cuda or torch.version.hip):
        raise BadInput(f"--device cuda needs a build of torch for GPUs, and this is {torch.__version__}")
