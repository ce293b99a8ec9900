"""Holds a writer of state.json to its schema.

Readers pass over a key that they do not know and do without most others. Here every key of the schema must be
written, but for those that this file names, and no other may be.
"""

import dataclasses
import typing

from shoal._observe.records import schema
from shoal._observe.records.state import Process, SavedState

EXAMINED = "cores runnable hogs_gil threads tasks"
LIVE = "at_breakpoint is_fetching process_state recent_cores thread_count resident_bytes"
ACCOUNT = "age cpu_seconds waited_seconds waiting_seconds peak_bytes totals open"
IN_A_MESH = "origin mesh rank phase seconds detail call method open_calls call_seconds"


def unwritten_by_agent(place, record, state, question):
    is_examined = question == "examine"
    unexamined = "" if is_examined else EXAMINED
    match place:
        case "":
            unasked = " examined_seconds" * (not is_examined) + " calls" * (question in (None, "status"))
            return "notes" + unasked + " pools queues" * ("pools" not in state)
        case "driver" if state["ending"]:
            return f"host is_silent behind waiting_for {IN_A_MESH} {LIVE} {EXAMINED}"
        case "driver":
            return f"host is_silent behind {IN_A_MESH} {unexamined}"
        case "workers" if record["phase"] in ("stopped", "dead"):
            return f"host is_silent behind cores runnable hogs_gil {LIVE}"
        case "workers":
            return f"host is_silent behind {unexamined}"
        case "hosts":
            unlost = " loss lost_for" * ("loss" not in record)
            return "keeps_records" + " behind" * (not record["silent"]) + unlost
        case "calls":
            return "number"
    return ""


def unwritten_by_watch(place, record, state, question):
    is_examined = question == "examine"
    never = f"{ACCOUNT} behind waiting_for at_breakpoint is_fetching recent_cores"
    match place:
        case "":
            return "monotonic_ns hosts pools queues" + " examined_seconds notes" * (question is None)
        case "driver" if question is None:
            return " ".join(Process.__annotations__.keys() - {"pid", "host"})
        case "driver":
            return f"id is_silent {IN_A_MESH} {never} {'' if is_examined else EXAMINED}"
        case "workers":
            has_ended = record["phase"] in ("stopped", "dead")
            unexamined = "" if is_examined and not has_ended else "cores runnable hogs_gil tasks"
            is_in_call = (
                any(record["id"] in call["missing"] for call in state["calls"]) and record["open_calls"]
            )
            return f"{never} {unexamined} {'' if is_in_call else 'call'}"
    return ""


def check(state, unwritten, question=None):
    """`question` is the one that `state` answers, if it is not the file. Returns the places that it has."""
    schema.check(state, SavedState)
    places = set()
    for place, record, keys in _objects_in(state, SavedState, ""):
        assert set(record) == keys - set(unwritten(place, record, state, question).split()), place
        places.add(place)
    return places


def _objects_in(value, hint, place):
    if isinstance(value, list):
        for item in value:
            yield from _objects_in(item, typing.get_args(hint)[0], place)
    elif type(value) is int:  # also a frame that repeats an earlier one
        return
    elif dataclasses.is_dataclass(hint) or typing.is_typeddict(hint) or hasattr(hint, "_fields"):
        hints = typing.get_type_hints(hint)
        yield place, value, set(hints)
        for key in value.keys() & hints.keys():
            yield from _objects_in(value[key], hints[key], key)
