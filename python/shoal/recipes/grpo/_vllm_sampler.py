"""The sampler on vLLM: an engine inside each worker."""

import os
from typing import Any

import torch

from shoal.integrations.vllm import ChannelTarget
from shoal.recipes.grpo._options import Options
from shoal.recipes.grpo._policy import inference_dtype
from shoal.recipes.grpo._pretrained import Pretrained
from shoal.recipes.grpo._sampler import Completions, Sampler


class VllmSampler(Sampler):
    def __init__(self, start: Pretrained, options: Options) -> None:
        super().__init__(start, options)
        # In this process, so that pushed tensors reach the model without another hop.
        os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"
        import vllm

        dtype = inference_dtype(options)
        self._engine: Any = vllm.LLM(
            str(start.folder),
            dtype=str(dtype).removeprefix("torch."),
            skip_tokenizer_init=True,
            generation_config="vllm",  # not the model's top-k or penalties, which the trainer doesn't apply
            logprobs_mode="processed_logprobs",  # after the temperature
            max_model_len=start.longest_sequence,
            gpu_memory_utilization=options.vllm_memory or (0.3 if options.colocate else 0.85),
            enforce_eager=options.device == "cpu",
        )
        self._target = ChannelTarget(self._engine, start.model(device_map="meta"))

    def parameters(self) -> dict[str, Any]:
        return self._target.weights()

    def pushed(self, version: int) -> None:
        self._target.pushed(version)

    def complete(self, prompts: list[list[int]], seeds: list[int] | None, into: Completions) -> None:
        import vllm

        _, copies, longest = into.tokens.shape
        settings = [
            vllm.SamplingParams(
                n=copies,
                max_tokens=longest,
                temperature=0 if seeds is None else self.options.temperature,
                seed=None if seeds is None else seeds[row],
                stop_token_ids=self.stops,
                logprobs=0,
                detokenize=False,
            )
            for row in range(len(prompts))
        ]
        requests = [{"prompt_token_ids": prompt} for prompt in prompts]
        for row, answer in enumerate(self._engine.generate(requests, settings, use_tqdm=False)):
            for copy, made in enumerate(answer.outputs):
                tokens = list(made.token_ids)
                log_probs = [at[token].logprob for at, token in zip(made.logprobs, tokens, strict=True)]
                into.tokens[row, copy, : len(tokens)] = torch.tensor(tokens)
                into.log_probs[row, copy, : len(tokens)] = torch.tensor(log_probs)
                into.lengths[row, copy] = len(tokens)
