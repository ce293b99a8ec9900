"""The recipe's sampler on transformers, and the tokens that a reward is not shown."""

from torch import Tensor

from shoal import rollouts
from shoal.integrations.transformers import stop_tokens
from shoal.recipes import BadInput
from shoal.recipes.grpo._model.policy import Policy, inference_dtype
from shoal.recipes.grpo._model.pretrained import Pretrained
from shoal.recipes.grpo._options import Options
from shoal.recipes.grpo._training.packed_attention import FAMILIES

_CACHE_SHARE = 0.2  # of a host between its samplers, or of a GPU that has a trainer too


class TransformersSampler(rollouts.TransformersSampler):
    def __init__(self, start: Pretrained, options: Options) -> None:
        self.policy = policy = Policy(start, options, inference_dtype(options))
        share: float | None = _CACHE_SHARE / options.samplers
        if options.device == "cuda":
            share = _CACHE_SHARE if options.colocate else None
        stops = stop_tokens(start.folder, start.tokenizer())
        try:
            super().__init__(
                policy.model.to(policy.device),
                stops=stops,
                cache_tokens=options.sampler_tokens,
                cache_share=share,
                check=policy.model.config.model_type not in FAMILIES,
            )
        except ValueError as error:
            raise BadInput(f"{start.name}: {error}") from None

    def weights(self) -> dict[str, Tensor]:
        return self.policy.weights()

    def version(self) -> int:
        """Unlike a count of pushes, it goes on in a resumed run."""
        return int(self.policy.steps_learnt)


def unshown_tokens(start: Pretrained) -> frozenset[int]:
    """The stops and the pad. Other special tokens stay, as a reward may look for them."""
    tokenizer = start.tokenizer()
    return frozenset({*stop_tokens(start.folder, tokenizer), tokenizer.pad_token_id} - {None})
