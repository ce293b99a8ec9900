"""The names and shapes of the models' tensors, and how ranks cut them."""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import NamedTuple

ITEM_SIZE = 2  # of bf16

Sizes = tuple[int, ...]


class Spec(NamedTuple):
    shape: Sizes
    axis: int | None = None  # the one that tensor parallelism splits


class Box(NamedTuple):
    offset: Sizes
    extent: Sizes

    @property
    def slices(self) -> tuple[slice, ...]:
        return tuple(slice(start, start + size) for start, size in zip(*self, strict=True))


def box_of(shape: Sizes, axis: int | None, rank: int, ranks: int) -> Box:
    """As FSDP cuts: chunks are rounded up, so the last ones may be short or empty."""
    offset, extent = [0] * len(shape), list(shape)
    if axis is not None:
        step = -(-shape[axis] // ranks)
        offset[axis] = min(rank * step, shape[axis])
        extent[axis] = min(step, shape[axis] - offset[axis])
    return Box(tuple(offset), tuple(extent))


class Model(ABC):
    @abstractmethod
    def specs(self) -> dict[str, Spec]: ...

    @property
    def nbytes(self) -> int:
        return sum(math.prod(spec.shape) for spec in self.specs().values()) * ITEM_SIZE


@dataclass(frozen=True)
class EqualTensors(Model):
    count: int
    shape: Sizes

    def specs(self) -> dict[str, Spec]:
        return {f"layers.{index}.weight": Spec(self.shape) for index in range(self.count)}


@dataclass(frozen=True)
class Transformer(Model):
    """GPT-2's architecture, which stores a linear layer as (inputs, outputs)."""

    width: int
    layers: int
    vocabulary: int = 50257

    def specs(self) -> dict[str, Spec]:
        width = self.width
        vector = Spec((width,))
        block = {
            "ln_1.weight": vector,
            "ln_1.bias": vector,
            "attn.c_attn.weight": Spec((width, 3 * width), 1),
            "attn.c_attn.bias": Spec((3 * width,), 0),
            "attn.c_proj.weight": Spec((width, width), 0),
            "attn.c_proj.bias": vector,
            "ln_2.weight": vector,
            "ln_2.bias": vector,
            "mlp.c_fc.weight": Spec((width, 4 * width), 1),
            "mlp.c_fc.bias": Spec((4 * width,), 0),
            "mlp.c_proj.weight": Spec((4 * width, width), 0),
            "mlp.c_proj.bias": vector,
        }
        return {
            "wte.weight": Spec((self.vocabulary, width), 0),
            "wpe.weight": Spec((1024, width)),
            **{f"h.{layer}.{name}": spec for layer in range(self.layers) for name, spec in block.items()},
            "ln_f.weight": vector,
            "ln_f.bias": vector,
        }


GPT2 = Transformer(width=768, layers=12)  # 148 tensors, 249 MB
LARGE = Transformer(width=2048, layers=23)  # 280 tensors, 2.5 GB
NARROW = Transformer(width=256, layers=12, vocabulary=8192)  # 148 tensors, 24 MB
SMALL_TENSORS = EqualTensors(150, (64, 32))  # of 4 KiB each


def expert_model() -> dict[str, Spec]:
    """70,824 tensors and a trillion parameters, with linear layers stored as (outputs, inputs)."""
    width, inner, experts, layers, vocabulary = 7168, 2048, 384, 61, 163840
    block = {
        "input_layernorm": Spec((width,)),
        "self_attn.q_proj": Spec((8192, width), 0),
        "self_attn.k_proj": Spec((1024, width), 0),
        "self_attn.v_proj": Spec((1024, width), 0),
        "self_attn.o_proj": Spec((width, 8192), 1),
        "self_attn.q_norm": Spec((128,)),
        "self_attn.k_norm": Spec((128,)),
        "post_attention_layernorm": Spec((width,)),
        "mlp.gate": Spec((experts, width)),
    }
    for expert in range(experts):
        block[f"mlp.experts.{expert}.gate_proj"] = Spec((inner, width), 0)
        block[f"mlp.experts.{expert}.up_proj"] = Spec((inner, width), 0)
        block[f"mlp.experts.{expert}.down_proj"] = Spec((width, inner), 1)
    modules = {
        "model.embed_tokens": Spec((vocabulary, width), 0),
        **{f"model.layers.{layer}.{name}": spec for layer in range(layers) for name, spec in block.items()},
        "model.norm": Spec((width,)),
        "lm_head": Spec((vocabulary, width), 0),
    }
    return {f"{name}.weight": spec for name, spec in modules.items()}
