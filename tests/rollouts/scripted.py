"""A sampler that writes what a test tells it to, and a tiny tokenizer and model for chats."""

import asyncio
import importlib.util
import re
import time
from pathlib import Path

from shoal.rollouts import Completion, OutOfTokens, Policy, Sampler

SPECIAL = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]
STOPS = (0, 2)
TAGS = ["<tool_call>", "</tool_call>", "<tool_response>", "</tool_response>", "<think>", "</think>"]

END = "<|im_end|>"
ASKED = {"role": "user", "content": "What is 1 + 2?"}
CALLED = '<tool_call>\n{"name": "add", "arguments": {"a": 1, "b": 2}}\n</tool_call>'


def add(a: int, b: int) -> int:
    """Adds two numbers.

    Args:
        a: The first.
        b: The second.
    """
    return a + b


def real_template(name):
    """One of those that TRL ships, such as "qwen3"."""
    folder = Path(importlib.util.find_spec("trl").origin).parent / "chat_templates"
    return (folder / f"{name}.jinja").read_text()


def chat_tokenizer(template="smollm2", special=(), eos="<|im_end|>"):
    """A token for each byte, and for "ab" and two newlines, with a real model's template."""
    import tokenizers
    import transformers

    levels = tokenizers.pre_tokenizers.ByteLevel
    words = [*SPECIAL, *sorted(levels.alphabet()), "ab", "ĊĊ"]
    vocabulary = {word: index for index, word in enumerate(words)}
    inner = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, [("a", "b"), ("Ċ", "Ċ")]))
    inner.pre_tokenizer = levels(add_prefix_space=False, use_regex=False)
    inner.decoder = tokenizers.decoders.ByteLevel()
    text = real_template(template)
    inner.add_special_tokens([*SPECIAL, *special, *sorted(set(re.findall(r"<\|\w+\|>", text)))])
    inner.add_tokens([tag for tag in TAGS if tag in text])  # not special, as in Qwen's
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=inner, eos_token=eos, bos_token="<|endoftext|>", chat_template=text
    )


def save_chat_model(folder, template="smollm2", width=16):
    """A random two-layer Llama, with `chat_tokenizer`."""
    import torch
    import transformers

    tokenizer = chat_tokenizer(template)
    tokenizer.save_pretrained(folder)
    torch.manual_seed(0)
    config = transformers.LlamaConfig(
        vocab_size=len(tokenizer),
        hidden_size=width,
        intermediate_size=32,
        num_hidden_layers=2,
        num_attention_heads=2,
        max_position_embeddings=2048,
        initializer_range=0.2,
        bos_token_id=None,
        eos_token_id=list(STOPS),
    )
    transformers.LlamaForCausalLM(config).save_pretrained(folder)
    return folder


class Scripted(Sampler):
    """Gives each request the next tokens that it was told to `say`, or else `script(request)`.

    Its nth completion has the version n, counted from the last `say`.
    """

    def __init__(self, script=None):
        self._script, self._replies, self._stops = script, [], STOPS
        self._requests, self._cancelled = [], 0

    def say(self, replies, stops=STOPS):
        """A reply of None never comes."""
        self._replies, self._stops, self._requests, self._cancelled = list(replies), stops, [], 0

    def stall(self, seconds):
        time.sleep(seconds)

    def requests(self):
        return self._requests

    def cancelled(self):
        return self._cancelled

    async def generate(self, requests, cohort=None):
        return [await self._complete(request) for request in requests]

    async def _complete(self, request):
        version = len(self._requests)
        self._requests.append(request)
        tokens = self._replies.pop(0) if self._replies else self._script(request)
        if tokens is None:
            try:
                await asyncio.Event().wait()
            finally:
                self._cancelled += 1
        tokens = tokens[: request.max_tokens]
        log_probs = [-1 / (1 + token) for token in tokens]
        return Completion(tokens, log_probs, [version] * len(tokens), tokens[-1] not in self._stops)


class Stage:
    """Plays episodes against a pool of one `Scripted`."""

    def __init__(self, samplers, tokenizer):
        self.samplers, self.tokenizer = samplers, tokenizer

    def encode(self, text):
        return self.tokenizer.encode(text, add_special_tokens=False)

    def whole(self, messages, tools=None, **arguments):
        """What transformers makes of the chat."""
        arguments = {"add_generation_prompt": True, "return_dict": False} | arguments
        return self.tokenizer.apply_chat_template(messages, tools=tools, **arguments)

    def texts(self, episode):
        return [self.tokenizer.decode(trace.tokens) for trace in episode.traces]

    def sampled(self, episode):
        """The text with a loss, in each trace."""
        pairs = [zip(trace.tokens, trace.mask, strict=True) for trace in episode.traces]
        return [self.tokenizer.decode([token for token, has_loss in one if has_loss]) for one in pairs]

    def requests(self):
        return self.samplers.call(Scripted.requests)().result()

    def play(self, function, replies, *, stops=STOPS, may_fail=False, **options):
        """`replies` are texts or tokens. What the function raises is raised here."""
        replies = [self.encode(one) if isinstance(one, str) else one for one in replies]
        self.samplers.call(Scripted.say)(replies, stops).result()
        raised = []

        async def watched(chat):
            try:
                return await function(chat)
            except BaseException as error:
                raised.append(error)
                raise

        policy = Policy(self.samplers, self.tokenizer, **options)
        [episode] = asyncio.run(policy.play(watched, seed=0))
        if raised and not may_fail and not isinstance(raised[0], OutOfTokens):
            raise raised[0]
        for trace in episode.traces:
            assert len(trace.tokens) == len(trace.mask) == len(trace.log_probs) == len(trace.versions)
        return episode
