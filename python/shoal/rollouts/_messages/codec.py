"""Text to tokens and back, so that what a tool or a user writes cannot end a turn or begin one."""

import re
from collections import defaultdict
from collections.abc import Iterable
from typing import Any

_BREAK = "\ufdd0"  # a noncharacter; the text on each side of it is encoded by itself
_SURROGATE = re.compile("[\ud800-\udfff]")
_SLACK = 16  # tokens by which a text's beginning may outnumber its share of the whole's


class Guard:
    """Marks these tokens in a text, so that `Codec.encode` spells them out."""

    def __init__(self, tokens: Iterable[str]) -> None:
        rests = defaultdict(list)
        for token in tokens:
            if len(token) > 1:
                rests[token[0]].append(re.escape(token[1:]))
        starts = (f"{re.escape(first)}(?={'|'.join(rest)})" for first, rest in rests.items())
        self._starts = re.compile("|".join(starts) or "(?!)")

    def __call__(self, text: str) -> str:
        return self._starts.sub(rf"\g<0>{_BREAK}", text.replace(_BREAK, "\ufffd"))


class Codec:
    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer
        self._anchor = str(tokenizer.eos_token or "")
        self._anchor_tokens = len(self._encode(self._anchor))

    def encode(self, text: str) -> list[int]:
        first, _, rest = text.partition(_BREAK)
        return self._encode(first) + self.encode_within(rest)

    def encode_within(self, text: str) -> list[int]:
        """After other tokens, where SentencePiece must not put a space before the first word."""
        pieces = (self._encode(self._anchor + piece) for piece in text.split(_BREAK) if piece)
        return [token for piece in pieces for token in piece[self._anchor_tokens :]]

    def decode(self, tokens: list[int]) -> str:
        return str(self._tokenizer.decode(tokens, clean_up_tokenization_spaces=False))

    def surely_exceeds(self, text: str, tokens: int) -> bool:
        """Reads no more of a huge text than it needs to."""
        size = 4 * (max(tokens, 0) + _SLACK)
        while size < len(text):
            if len(self._encode(text[:size])) > tokens + _SLACK:
                return True
            size *= 2
        return False

    def _encode(self, text: str) -> list[int]:
        if not text.isascii():
            text = _SURROGATE.sub("\ufffd", text)  # as a tool leaves that cuts an emoji in two
        return list(self._tokenizer.encode(text, add_special_tokens=False, verbose=False))
