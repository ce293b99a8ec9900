"""The sampler on vLLM."""

from typing import Any

import torch

from shoal.recipes import BadInput
from shoal.recipes.grpo._model.pretrained import Pretrained
from shoal.recipes.grpo._options import Options
from shoal.recipes.grpo._rollouts import Rollouts
from shoal.recipes.grpo._sampling.sampler import Completions, Sampler
from shoal.recipes.grpo._sampling.vllm_engine import VllmEngine


class VllmSampler(Sampler):
    def __init__(self, start: Pretrained, options: Options) -> None:
        super().__init__(start, options)
        try:
            self._engine = VllmEngine(start, options)
            self._generate([[0]], [0], copies=1, longest=1)  # some settings are refused only in a request
        except Exception as error:  # each of vLLM's layers has its own
            cause = " ".join(str(error).split()).removesuffix(".") or type(error).__name__
            advice = ". --vllm-memory sets its share of the device" if "memory" in cause.lower() else ""
            raise BadInput(f"vLLM cannot serve {start.name}: {cause}{advice}") from error

    def sample(self, requests: list[tuple[list[int], int]]) -> Rollouts:
        rollouts = super().sample(requests)
        self._engine.sleep()  # within this call, so before the trainers start
        return rollouts

    def parameters(self) -> dict[str, Any]:
        return self._engine.weights()

    def pushed(self, version: int) -> None:
        self._engine.pushed(version)

    def complete(self, prompts: list[list[int]], seeds: list[int] | None, into: Completions) -> None:
        _, copies, longest = into.tokens.shape
        for row, answer in enumerate(self._generate(prompts, seeds, copies, longest)):
            for made in answer.outputs:
                length = len(made.token_ids)
                into.tokens[row, made.index, :length] = torch.tensor(made.token_ids)
                into.log_probs[row, made.index, :length] = torch.tensor(made.logprobs.logprobs)
                into.lengths[row, made.index] = length

    def _generate(self, prompts: list[list[int]], seeds: list[int] | None, copies: int, longest: int) -> Any:
        import vllm

        settings = [
            vllm.SamplingParams(
                n=copies,
                max_tokens=longest,
                temperature=0 if seeds is None else self.options.temperature,
                top_p=self.options.top_p,
                seed=None if seeds is None else seeds[row],
                stop_token_ids=self.stops,
                logprobs=0,  # the sampled token's alone
                flat_logprobs=True,
                detokenize=False,
            )
            for row in range(len(prompts))
        ]
        requests = [{"prompt_token_ids": prompt} for prompt in prompts]
        engine = self._engine
        engine.wake()
        return engine.llm.generate(requests, settings, lora_request=engine.lora_request, use_tqdm=False)
