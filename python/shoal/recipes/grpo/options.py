"""Every setting of a GRPO run. The command line is generated from this dataclass."""

# ruff: noqa: RUF009  (`_option` returns a `field`, not a shared default)

import math
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any

from shoal.recipes import BadInput

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
FALLBACK_MODEL = "distilbert/distilgpt2"

_UNSET: Any = object()


def _option(
    default: object, about: str, *, with_data: object = _UNSET, metavar: str = "N", least: int | None = None
) -> Any:
    """A field whose default may depend on whether there is a prompt file."""
    with_data = default if with_data is _UNSET else with_data
    return field(
        default=default if with_data == default else _UNSET,
        metadata={
            "about": about,
            "default": default,
            "with_data": with_data,
            "metavar": metavar,
            "least": least,
        },
    )


@dataclass(frozen=True, kw_only=True)
class Options:
    """The defaults suit two CPU cores."""

    model: str | None = _option(
        None,
        f"Hugging Face id or folder of a causal model (default: {DEFAULT_MODEL}, else {FALLBACK_MODEL})",
        metavar="ID_OR_FOLDER",
    )
    data: Path | None = _option(
        None, "JSON Lines file of prompts and answers (default: a built-in look-up task)", metavar="FILE"
    )
    out: Path | None = _option(
        None, "new or empty folder for the trained model (default: checkpoints/grpo-N)", metavar="DIR"
    )
    steps: int = _option(20, "updates, each on fresh samples", with_data=5, least=1)
    trainers: int = _option(1, "data-parallel trainer workers", least=1)
    samplers: int = _option(1, "sampler workers", least=1)
    hosts: int | None = _option(
        None, "hosts to spread each role over, under Ray or SLURM (default: as few as fit)", least=1
    )
    prompts: int = _option(4, "prompts in a step", with_data=2, least=1)
    group: int = _option(8, "completions sampled for each prompt", with_data=4, least=2)
    max_new_tokens: int = _option(2, "longest completion, in tokens", with_data=128, least=1)
    held_out: int = _option(100, "prompts kept out of training to measure accuracy", with_data=16, least=1)
    lr: float = _option(2e-5, "Adam's learning rate", with_data=1e-6, metavar="RATE")
    temperature: float = _option(1.0, "sampling temperature in training", metavar="T")
    seed: int = _option(0, "decides the held-out prompts, the order of the rest and the samples", least=0)
    chat: bool = _option(False, "put prompts in the model's chat template, if it has one", with_data=True)
    push: bool = _option(True, "send the samplers new weights after each step; --no-push is a control")

    def __post_init__(self) -> None:
        for option in fields(self):
            if getattr(self, option.name) is _UNSET:
                default = option.metadata["default" if self.data is None else "with_data"]
                object.__setattr__(self, option.name, default)
            value, least = getattr(self, option.name), option.metadata["least"]
            flag = "--" + option.name.replace("_", "-")
            is_count = option.type is int or (least is not None and value is not None)
            if is_count and not (isinstance(value, int) and value >= least):
                raise BadInput(f"{flag} must be a whole number, {least} or more, not {value!r}")
            if option.type is float and not 0 < value < math.inf:
                raise BadInput(f"{flag} must be a finite number above 0, not {value!r}")
