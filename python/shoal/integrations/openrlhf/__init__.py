"""OpenRLHF's weight sync over Shoal's channel. See docs/vllm.md."""

from .._versions import require

__all__ = ["install"]


def install() -> None:
    """Replaces OpenRLHF's rollout and policy actors. Call it before importing its training script."""
    require("openrlhf", "0.11.2", "0.12")
    require("vllm", "0.29", "1")
    from . import _policy, _rollout

    _rollout.install()
    _policy.install()
