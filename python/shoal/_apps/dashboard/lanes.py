"""One row of the timeline: overlapping bars go on lanes, and those too thin to see are merged."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from shoal._observe.records.runs import Run
from shoal._observe.records.state import Process, State, call_name
from shoal._observe.records.timeline import Bar, bars_of

_MOST_LANES = 3  # for calls, and as many for spans
_THIN_PIXELS = 2


def row_of(
    run: Run, state: State, incarnations: Sequence[Process], since: float, until: float, pixels: int
) -> dict[str, Any]:
    """`incarnations` are the processes that have been this rank, oldest first."""
    bars = [bar for process in incarnations for bar in bars_of(run, state, process, since, until)]
    guests = run.guests
    thin = _THIN_PIXELS * (until - since) / pixels
    lanes = _lanes(bar for bar in bars if bar.kind != "span")
    lanes += _lanes(bar for bar in bars if bar.kind == "span")
    return {
        "lanes": [[_record(group, guests) for group in _merged(lane, thin)] for lane in lanes],
        "deaths": list(_deaths(run.age(state), incarnations)),
    }


def _lanes(bars: Iterable[Bar]) -> list[list[Bar]]:
    """What finds no free lane shares the last."""
    lanes: list[list[Bar]] = []
    for bar in bars:
        for lane in lanes:
            if lane[-1].end <= bar.start:
                lane.append(bar)
                break
        else:
            if len(lanes) < _MOST_LANES:
                lanes.append([])
            lanes[-1].append(bar)
    return lanes


def _merged(lane: Iterable[Bar], thin: float) -> Iterator[list[Bar]]:
    """Groups that start `thin` apart or are about as wide, so that their number is bounded by the pixels."""
    group: list[Bar] = []
    end = 0.0
    is_thin = False
    for bar in lane:
        was_thin, is_thin = is_thin, bar.end - bar.start < thin
        if group:
            first = group[0]
            goes_on = was_thin and is_thin and bar.name == first.name and bar.start - end < thin / 2
            coincides = bar.start - first.start < thin and bar.end - end < thin and was_thin == is_thin
            if not (goes_on or coincides or (bar.start < end and not was_thin)):
                yield group
                group = []
        end = max(end, bar.end) if group else bar.end
        group.append(bar)
    if group:
        yield group


def _record(group: Sequence[Bar], guests: dict[int, str]) -> dict[str, Any]:
    """A group goes by the name of its longest bar. Keys that would be zero are left out."""
    bar = max(group, key=lambda bar: bar.end - bar.start)
    end = max(bar.end for bar in group)
    record = {"start": round(group[0].start, 7), "end": round(end, 7), "kind": bar.kind, "name": bar.name}
    extra: dict[str, Any] = {"guest": guests.get(bar.guest), "queued": round(group[0].queued, 7)}
    if group[1:]:
        extra["count"] = len(group)
        extra["seconds"] = round(sum(bar.end - bar.start for bar in group), 7)
        extra["raised"] = sum(bar.outcome == "raised" for bar in group)
        extra["is_mixed"] = any(other.name != bar.name for other in group)
    else:
        extra["outcome"] = bar.outcome
        extra["call"] = bar.id and bar.kind not in ("span", "gap") and call_name(bar.id)
        extra["parent"] = bar.parent and call_name(bar.parent)
        extra |= {part: round(getattr(bar, part), 7) for part in ("unpacking", "packing")}
    return record | {key: value for key, value in extra.items() if value}


def _deaths(now: float, incarnations: Sequence[Process]) -> Iterator[tuple[float, float]]:
    """From each death until the next process began."""
    for process, following in zip(incarnations, [*incarnations[1:], None], strict=True):
        if process.phase == "dead":
            died, revived = now - process.seconds, now
            if following:
                revived -= following.age + following.seconds * following.has_ended
            yield died, max(died, revived)
