"""Advice when any role runs out of memory. The driver gives it, since the kernel's kill leaves no worker."""

import contextlib
import re
from collections.abc import Iterator

import shoal
from shoal.recipes.grpo._options import Options

# From the kernel's kill or CUDA, torch's CPU allocator, C++, and vLLM's checks at its start.
_SIGNS = re.compile(r"out of memory|can't allocate memory|bad_alloc|memory for the cache|KV cache is needed")
_ROLE = re.compile(r"\b(trainer|sampler|reference|teacher|reward|episode)\[\d+\].*")


@contextlib.contextmanager
def explaining_memory(options: Options) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        if not (place := _ROLE.search(_text_of(error))) or not is_out_of_memory(error):
            raise
        phase, advice = _advice(place[1], place[0], options)
        cause = str(error).partition("\n")[0] or type(error).__name__
        raise shoal.Error(f"a {place[1]} ran out of memory while {phase}. {advice}.\n  {cause}") from error


def is_out_of_memory(error: Exception) -> bool:
    return isinstance(error, MemoryError) or bool(_SIGNS.search(_text_of(error)))


def _text_of(error: Exception) -> str:
    return "\n".join([str(error), *getattr(error, "__notes__", ())])


def _advice(role: str, call: str, options: Options) -> tuple[str, str]:
    shard = "more --trainers" if options.fsdp else "--fsdp with more --trainers"
    tokens = options.micro_batch_tokens
    passes = f"Lower --micro-batch-tokens from {tokens}" if tokens else "Set --micro-batch-tokens, say to 512"
    passes += f". If one answer is too long, lower --max-new-tokens from {options.max_new_tokens}"
    if role == "reward":
        return "scoring", "Lower --reward-workers, or what the reward keeps"
    if role == "episode":
        return "playing episodes", "Raise --episode-workers, or lower --staleness"
    if role == "sampler":
        flag = "Lower --sampler-tokens"
        if options.sampler != "transformers":
            flag += " (with vLLM, change --vllm-memory)"
        if "generate()" in call:
            return "sampling", f"{flag} or --max-new-tokens"
        apart = ", or leave out --colocate" if options.colocate else ""
        return "loading weights", f"{flag}, give a smaller --model{apart}"
    if "step()" in call:
        return "training", passes
    if "annotate()" in call:
        return "computing log-probabilities", passes
    if "save_model()" in call:
        return "saving the model", "Resume " + (
            "without --merge" if options.merge else "with --save-dtype bfloat16"
        )
    phase = "handling a checkpoint" if "checkpoint()" in call else "loading or pushing weights"
    return phase, f"Use {shard}" + ("" if options.lora or role != "trainer" else ", or --lora")
