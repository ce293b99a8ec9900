"""One episode's requests, of which only those that the agent gets an answer to are trained on."""

import asyncio
import hashlib
from collections import Counter

from shoal.rollouts._chat import Chat, OutOfTokens
from shoal.rollouts._endpoint.protocol import Json, Question, Refusal, answer
from shoal.rollouts._messages.forms import BadChat


def no_key() -> Refusal:
    said = "the API key is missing or wrong, or its episode has ended. Use this episode's own api_key"
    return Refusal(401, "invalid_api_key", said)


class Admission:
    def __init__(self, chat: Chat) -> None:
        self.chat = chat
        self.out_of_tokens: OutOfTokens | None = None  # if that is what its last request was told
        self._turns: dict[bytes, asyncio.Task[Json]] = {}  # the latest for each body's digest
        self._waiting: Counter[asyncio.Task[Json]] = Counter()
        self._is_closed = False

    async def ask(self, question: Question, body: bytes, *, is_retry: bool) -> Json:
        """A turn that nobody waits for is cancelled. One whose answer was lost on its way is given again."""
        if self._is_closed:
            raise no_key()
        digest = hashlib.sha256(body).digest()
        turn = self._turns.get(digest) if is_retry else None
        if turn is None or turn.cancelling() or (turn.done() and (turn.cancelled() or turn.exception())):
            turn = self._turns[digest] = asyncio.create_task(self._take_turn(question))
        self._waiting[turn] += 1
        try:
            await asyncio.wait([turn])
        finally:
            self._waiting -= Counter([turn])
            if turn not in self._waiting:
                turn.cancel()
        if turn.cancelled():
            raise no_key()
        return turn.result()

    def refuse(self, error: OutOfTokens) -> Refusal:
        self.out_of_tokens = error
        return Refusal(400, "context_length_exceeded", str(error), "messages")

    def close(self) -> None:
        self._is_closed = True
        for turn in self._waiting:
            turn.cancel()

    async def _take_turn(self, question: Question) -> Json:
        self.out_of_tokens = None
        try:
            reply, prompt, completion = await self.chat._reply(
                question.messages, question.tools, question.max_tokens, question.stop, question.most_calls
            )
        except OutOfTokens as error:
            raise self.refuse(error) from None
        except BadChat as error:
            raise Refusal(400, "invalid_value", str(error)) from None
        except Exception as error:
            raise Refusal(
                500, "server_error", f"the policy failed: {type(error).__name__}: {error}"
            ) from None
        turn = self.chat.episode.turns
        return answer(question, reply, turn, len(prompt), len(completion.tokens), completion.is_truncated)
