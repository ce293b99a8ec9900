"""Weights from one mesh into another, written in place."""

from ._channel import Channel, Report, connect
from ._workers import Incomplete, Weights

__all__ = ["Channel", "Incomplete", "Report", "Weights", "connect"]
