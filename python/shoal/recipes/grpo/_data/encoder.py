"""Turns a problem into the tokens that the model reads, with its chat template applied once."""

import functools
import inspect
import os
import re
from array import array
from collections.abc import Mapping
from dataclasses import replace

from shoal import rollouts
from shoal.recipes import BadInput
from shoal.recipes._options import suggestion
from shoal.recipes.grpo._data.cells import squeezed, without_nulls
from shoal.recipes.grpo._data.messages import looks_rendered
from shoal.recipes.grpo._data.problem import Message, Problem, Schema
from shoal.recipes.grpo._model.pretrained import Pretrained, summary
from shoal.recipes.grpo._options import Options

_SURROGATE = re.compile("[\ud800-\udfff]")
_SYSTEM, _USER, _REPLY = "@system@", "@user@", "@reply@"  # to see what a template puts around each
_USUAL_CONTEXT = 8192
_ASKED = [{"role": "user", "content": _USER}]


def _has_system(problem: Problem) -> bool:
    return bool(problem.system) or (
        not isinstance(problem.prompt, str) and problem.prompt[0]["role"] == "system"
    )


def _check_kept(messages: list[Message], text: str) -> None:
    for message in messages:  # templates pass over roles that they don't know
        if message["role"] not in ("assistant", "tool") and message["content"].strip() not in text:
            raise ValueError(f"its chat template leaves out a message with the role {message['role']!r}")


class Encoder:
    def __init__(
        self, start: Pretrained, options: Options, tools: Mapping[str | None, list[Schema]] | None = None
    ) -> None:
        """`tools` are those that will be run, by the name of a row's environment if there are several."""
        self._start, self._options, self._tools = start, options, tools or {None: []}
        self.tokenizer = start.tokenizer()
        self.drops_tools = False  # whether some row's tools could not be shown
        self.used_template = options.is_interactive
        self._arguments = options.chat_template_kwargs or {}
        for name in self._arguments:
            self._check_argument(name)
        if options.is_interactive and not self.tokenizer.chat_template:
            raise BadInput(
                f"{start.name} has no chat template, which tools and agents need. Use an instruct model"
            )
        limit = start.limit
        if limit and (options.max_context or 0) > limit.tokens:
            raise BadInput(f"--max-context is more than the {limit.tokens} that {start.name} {limit.reason}")

    def longest_sequence(self, longest_prompt: int) -> int:
        """The context that episodes are given."""
        options, limit = self._options, self._start.limit
        needed = longest_prompt + options.max_new_tokens
        if options.plays_rows:  # whose prompts are not known yet
            needed = options.max_context or max(needed, _USUAL_CONTEXT)
        return min(needed, options.max_context or needed, limit.tokens if limit else needed)

    def encoded(self, problem: Problem) -> Problem:
        """The problem with its tokens. Raises `BadInput` if the model cannot take it."""
        name = self._start.name
        if self._options.agent:  # it writes its own
            return problem
        if self._options.system_prompt and not _has_system(problem):
            problem = replace(problem, system=self._options.system_prompt)
        try:
            if self._options.is_interactive:
                problem = self._with_messages(problem)
                tokens = self._opening_tokens(problem)
            else:
                tokens = self._tokens(problem)
        except BadInput:
            raise
        except Exception as error:  # a chat template can raise anything
            raise BadInput(f"{name} cannot take this prompt: {summary(error)}") from None
        if not tokens:
            raise BadInput(f"the prompt has no tokens for {name}")
        if self._start.vocabulary and max(tokens) >= self._start.vocabulary:
            token = self.tokenizer.decode([max(tokens)])
            raise BadInput(
                f"the token {token!r} is in the tokenizer of {name}, but has no embedding. "
                "Call resize_token_embeddings, and save the model again"
            )
        self._check_length(len(tokens))
        return replace(problem, tokens=array("i", tokens))

    def _check_length(self, length: int) -> None:
        options, limit = self._options, self._start.limit
        if options.max_context or options.is_interactive:  # an episode ends where its context does
            if length >= (context := self.longest_sequence(length)):
                advice = "Raise --max-context or shorten" if options.max_context else "Shorten"
                raise BadInput(
                    f"a prompt of {length} tokens fills the context of {context}. {advice} the prompt"
                )
        elif limit and length + options.max_new_tokens > limit.tokens:
            raise BadInput(
                f"a prompt of {length} tokens and {options.max_new_tokens} new ones exceed the "
                f"{limit.tokens} that {self._start.name} {limit.reason}. "
                "Lower --max-new-tokens or shorten the prompt"
            )

    def _with_messages(self, problem: Problem) -> Problem:
        """And with the tools that will be run, in place of any that its row lists."""
        prompt = problem.prompt
        messages = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else without_nulls(prompt)
        if any(self._is_rendered(one["content"]) or looks_rendered(one["content"]) for one in messages):
            raise BadInput(
                "the prompt is in a chat template already, and cannot gain tools. Write it as messages"
            )
        if problem.system:
            messages = [{"role": "system", "content": problem.system}, *messages]
        chosen = None if None in self._tools else str(problem.row.get("environment"))
        if chosen not in self._tools:
            names = ", ".join(map(repr, self._tools))
            raise BadInput(
                f"its 'environment' must be one of {names}, not {problem.row.get('environment')!r}"
            )
        self.drops_tools |= problem.tools not in (None, self._tools[chosen])
        return replace(problem, messages=messages, tools=self._tools[chosen] or None)

    def _opening_tokens(self, problem: Problem) -> list[int]:
        tokens = rollouts.render(self.tokenizer, problem.messages, problem.tools, **self._arguments)
        if odd := [
            one for one in problem.messages if one["role"] not in ("system", "user", "assistant", "tool")
        ]:
            _check_kept(odd, self.tokenizer.decode(tokens, clean_up_tokenization_spaces=False))
        return tokens

    def _check_argument(self, name: str) -> None:
        """A template ignores what it does not know."""
        if name in inspect.signature(self.tokenizer.apply_chat_template).parameters.keys() - {"documents"}:
            raise BadInput(f"--chat-template-kwargs cannot set {name!r}, which follows from each prompt")
        if name not in (words := re.findall(r"\w+", str(self.tokenizer.chat_template or ""))):
            whose = f"the chat template of {self._start.name}"
            raise BadInput(f"--chat-template-kwargs: {whose} has no {name!r}{suggestion(name, words)}")

    def _tokens(self, problem: Problem) -> list[int]:
        prompt, has_template = problem.prompt, bool(self.tokenizer.chat_template)
        messages = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
        # verl's users often put a rendered prompt in a message.
        text = messages[0]["content"] if len(messages) == 1 else ""
        if has_template and self._is_rendered(text):
            has_bos = text.lstrip().startswith(self._bos)
            return self._encode(self._finished(problem, text if has_bos else self._bos + text))

        if has_template and (self._options.chat or not isinstance(prompt, str)):
            if text:
                text = text.removeprefix(self._bos)
                messages = [messages[0] | {"content": text}]
            if not looks_rendered(text):
                return self._encode(self._chat(problem, messages))
            if self._options.chat:
                raise BadInput(
                    f"the prompt is in a chat template, but not in that of {self._start.name}. "
                    "Write it as messages, or add --no-chat to use it as it is"
                )
        if not (isinstance(prompt, str) or looks_rendered(text)):
            raise ValueError("it is a list of messages, and the model has no chat template")
        if problem.system and not looks_rendered(text):
            text = f"{problem.system}\n\n{text}"
        has_bos = self.tokenizer.bos_token and text.startswith(self.tokenizer.bos_token)
        return self._encode(self._finished(problem, text), add_special_tokens=not has_bos)

    def _finished(self, problem: Problem, text: str) -> str:
        """For a text that goes through no template, and so gains no system message or tools."""
        if problem.system and squeezed(problem.system) not in squeezed(text):
            is_the_flags = problem.system == self._options.system_prompt
            raise BadInput(
                "the prompt is in a chat template already, without the system message beside it. "
                + ("Leave out --system-prompt" if is_the_flags else "Name that column with --leave-column")
            )
        self.drops_tools |= bool(problem.tools)
        return text

    def _chat(self, problem: Problem, messages: list[Message]) -> str:
        if any(self._is_rendered(message["content"]) for message in messages):
            raise BadInput(
                "one of the prompt's messages is in the chat template already, and would be put in it again. "
                "Make it plain text, or the only message"
            )
        if problem.system:
            messages = [{"role": "system", "content": problem.system}, *messages]
        if len(messages) > 1 and messages[0]["role"] == "system" and not self._takes_system:
            system, first, *rest = messages
            messages = [first | {"content": f"{system['content']}\n\n{first['content']}"}, *rest]
        self.used_template = True
        text = self._render(without_nulls(messages), tools=problem.tools)
        _check_kept(messages, text)
        if problem.tools and not self.drops_tools:
            self.drops_tools = text == self._render(without_nulls(messages))
        return text

    def _is_rendered(self, text: str) -> bool:
        """Whether it starts as this template's texts do, and has what ends a user's turn in them."""
        body = text.lstrip().removeprefix(self._bos).lstrip()
        begins = body.startswith(self._opening) or (self._bos and text.lstrip().startswith(self._bos))
        return bool(begins) and any(marker in "".join(body.split()) for marker in self._turn_markers)

    @functools.cached_property
    def _sample(self) -> str:
        return self._try(_ASKED)

    @functools.cached_property
    def _bos(self) -> str:
        """What the template starts with, unless that token opens every turn."""
        bos = self.tokenizer.bos_token
        return str(bos) if bos and self._sample.startswith(bos) and self._sample.count(bos) == 1 else ""

    @functools.cached_property
    def _opening(self) -> str:
        first = self._encode(self._sample.removeprefix(self._bos).lstrip())[:1]
        return str(self.tokenizer.decode(first)).strip()

    @functools.cached_property
    def _turn_markers(self) -> list[str]:
        """Without spaces: all between a question and its reply, and each special token of that."""
        replied = self._try([*_ASKED, {"role": "assistant", "content": _REPLY}]) or self._sample
        ends = [text.partition(_USER)[2] for text in (self._sample, replied)]
        between = "".join(os.path.commonprefix(ends).split())  # noqa: RUF071  (by character)
        special = [str(token) for token in self.tokenizer.added_tokens_decoder.values() if token.special]
        return [marker for marker in (between, *special) if marker and marker in between]

    @functools.cached_property
    def _takes_system(self) -> bool:
        return _SYSTEM in self._try([{"role": "system", "content": _SYSTEM}, *_ASKED])

    def _try(self, messages: list[Message]) -> str:
        try:
            return self._render(messages)
        except Exception:  # as Gemma's does for a system message
            return ""

    def _render(self, messages: list[Message], tools: list[Message] | None = None) -> str:
        is_begun = messages[-1]["role"] == "assistant"
        text = self.tokenizer.apply_chat_template(
            messages,
            tools=tools,
            add_generation_prompt=not is_begun,
            continue_final_message=is_begun,
            tokenize=False,
            **self._arguments,
        )
        return str(text)

    def _encode(self, text: str, *, add_special_tokens: bool = False) -> list[int]:
        if _SURROGATE.search(text):
            raise BadInput("the prompt has half of a \\u surrogate pair, as when an emoji is cut in two")
        return list(self.tokenizer.encode(text, add_special_tokens=add_special_tokens, verbose=False))
