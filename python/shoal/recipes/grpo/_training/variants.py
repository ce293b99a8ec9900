"""Where GRPO, Dr. GRPO, DAPO, GSPO and CISPO differ."""

from dataclasses import dataclass, replace
from typing import Literal

from shoal.recipes.grpo._options import Options


@dataclass(frozen=True)
class Variant:
    clip_low: float = 0.2
    clip_high: float = 0.2
    scales_advantages: bool = True  # by the group's deviation
    # What a token's loss is averaged over: its own episode and then all episodes, all sampled tokens, or
    # all the tokens that the episodes were allowed.
    mean_over: Literal["episodes", "tokens", "allowed tokens"] = "episodes"
    drops_equal_groups: bool = False
    penalises_overlong: bool = False
    ratio_per_sequence: bool = False  # one for a whole episode
    clips_weights: bool = False  # so that a token keeps its gradient however far it has moved
    teacher_weight: float = 0.0


_VARIANTS = {
    "grpo": Variant(),
    "dr-grpo": Variant(scales_advantages=False, mean_over="allowed tokens"),
    "dapo": Variant(clip_high=0.28, mean_over="tokens", drops_equal_groups=True, penalises_overlong=True),
    "gspo": Variant(clip_low=3e-4, clip_high=4e-4, ratio_per_sequence=True),
    "cispo": Variant(clip_low=1.0, clip_high=4.0, mean_over="tokens", clips_weights=True),
}


def variant_of(options: Options) -> Variant:
    variant = _VARIANTS[options.algo]
    return replace(
        variant,
        clip_low=options.clip_low or variant.clip_low,
        clip_high=options.clip_high or variant.clip_high,
        # A teacher has something to say about equal groups too.
        drops_equal_groups=bool(options.resample) or (variant.drops_equal_groups and not options.teacher),
        penalises_overlong=variant.penalises_overlong and bool(options.rewards),
        teacher_weight=options.teacher_weight if options.teacher else 0.0,
    )
