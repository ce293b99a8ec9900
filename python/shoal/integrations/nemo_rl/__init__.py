"""A refit transport for NeMo-RL: `policy.generation.refit_transport=shoal.integrations.nemo_rl:Transport`."""

from ._transport import Transport

__all__ = ["Transport"]
