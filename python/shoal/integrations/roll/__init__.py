"""ROLL's weight update, from each trainer rank straight into vLLM's workers. See docs/roll.md.

vLLM's workers import this package before they choose a device, so only its modules import ROLL.
"""

from ._trainer import SendsWeights

__all__ = ["SendsWeights"]
