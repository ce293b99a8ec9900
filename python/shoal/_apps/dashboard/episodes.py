"""The logged episodes, for the viewer: the steps that have any, a list of one step's, and one in full."""

import bisect
from collections.abc import Collection, Iterator
from typing import Any

from shoal._observe.records.episodes import EPISODES, Episode, Message, episode_in
from shoal._observe.records.figures import Rollback
from shoal._observe.records.journal import Follower

from .query import Query

_MOST_LISTED = 200
_GLIMPSE = 120


class EpisodeIndex:
    def __init__(self, folder: str) -> None:
        self._follower = Follower(EPISODES, folder)
        self._episodes: list[Episode] = []

    def answer(self, query: Query, rollbacks: Collection[Rollback]) -> dict[str, Any]:
        """Of the step nearest to the one that is asked for, among those with an episode that matches."""
        is_anew, lines = self._follower.read()
        self._episodes = self._episodes * (not is_anew) + list(filter(None, map(episode_in, lines)))
        wanted = query.find.casefold()
        found = [
            episode
            for episode in self._episodes
            if (not query.failed or _has_failed(episode))
            and (not wanted or any(wanted in text.casefold() for text in _texts(episode)))
        ]
        if not found:
            return {"step": None, "total": len(self._episodes)}

        steps = sorted({episode["step"] for episode in found})
        target = found[-1]["step"] if query.step is None else query.step
        step = min(steps, key=lambda step: abs(step - target))
        place = bisect.bisect_left(steps, step)

        def is_undone(episode: Episode) -> bool:
            return any(rollback.undoes(step, episode["monotonic_ns"]) for rollback in rollbacks)

        its = sorted((episode for episode in found if episode["step"] == step), key=is_undone)
        rows = [_row(episode) | {"is_undone": is_undone(episode)} for episode in its[:_MOST_LISTED]]
        at = next((at for at, row in enumerate(rows) if row["id"] == query.episode), 0)
        return {
            "step": step,
            "first": steps[0],
            "last": steps[-1],
            "previous": steps[place - 1] if place else None,
            "next": steps[place + 1] if step < steps[-1] else None,
            "found": len(found),
            "total": len(self._episodes),
            "rows": rows,
            "unlisted": len(its) - len(rows),
            "chosen": rows[at] | {"messages": its[at]["messages"], "details": its[at]["details"]},
        }


def _has_failed(episode: Episode) -> bool:
    return episode["ending"] in ("error", "timeout") or bool(episode["details"].get("error"))


def _texts(episode: Episode) -> Iterator[str]:
    yield episode["ending"] or ""
    yield from (str(value) for value in episode["details"].values() if value is not None)
    for message in episode["messages"]:
        yield from (message["content"], message.get("reasoning", ""), *_calls(message))


def _row(episode: Episode) -> dict[str, Any]:
    messages, details = episode["messages"], episode["details"]
    # If some replies are known to be the policy's, the others are a prompt's examples.
    replies = [message for message in messages if "versions" in message or "tokens" in message]
    replies = replies or [message for message in messages if message["role"] == "assistant"]
    versions = [version for reply in replies for version in reply.get("versions", ())]
    return {
        "id": str(episode["monotonic_ns"]),  # which is more than a browser's numbers hold
        "reward": episode["reward"],
        "ending": episode["ending"],
        "has_failed": _has_failed(episode),
        "split": details.get("split") if isinstance(details.get("split"), str) else None,
        "turns": len(replies),
        "calls": sum(len(reply.get("tool_calls", ())) for reply in replies),
        "versions": [min(versions), max(versions)] if versions else [],
        "glimpse": str(details.get("error") or (_gist(messages[-1]) if messages else ""))[:_GLIMPSE],
    }


def _gist(message: Message) -> str:
    return message["content"] or " ".join(_calls(message))


def _calls(message: Message) -> Iterator[str]:
    return (f"{call['name']} {call['arguments']}" for call in message.get("tool_calls", ()))
