"""The doctor's report: a verdict, and then the evidence, on one screen."""

import os
from collections.abc import Hashable, Iterator, Sequence, Set

from shoal._util.words import counted, first_few, printable, time_span

from ..records.state import STARTING, Call, Frame, Process, Stack, State, names
from .verdict import verdict_of
from .wording import awaited_in, grouped, whereabouts

_MOST_GROUPS = 5
_MOST_USER_FRAMES = 3
_LONGEST_SOURCE = 70
_LONGEST_NAMES = 80


def lines(
    state: State, *, subject: int | None = None, full: bool = False, chosen: Sequence[Process] | None = None
) -> list[str]:
    """With `full`, every group, frame, thread and task. The verdict is the same whichever are `chosen`."""
    verdict = verdict_of(state, subject)
    suspects = set(verdict.suspects)
    report = [f"Verdict: {verdict.text}", ""]
    oldest = next((call for call in state.calls.values() if not call.stream), None)
    if call := verdict.call or oldest:
        report += _call_lines(state, call, "Oldest unfinished call" if call is oldest else "Unfinished call")
        if oldest and call is not oldest:
            report.append(f"Oldest unfinished call: {oldest.title}, {_where(state, oldest)}")
        report.append("")
    if serving := list(_serving_lines(state)):
        report += [*(serving if full else first_few(serving, _MOST_GROUPS)), ""]

    groups = _groups(state, state.shown if chosen is None else chosen, suspects)
    if not full and groups[_MOST_GROUPS:]:  # what most ranks do is what the odd ones are compared with
        largest = max(range(len(groups)), key=lambda place: len(groups[place]))
        groups.insert(min(largest, _MOST_GROUPS - 1), groups.pop(largest))
    for group in groups if full else groups[:_MOST_GROUPS]:
        report += _group_lines(state, group, verdict.kind if group[0] in suspects else "", full)
    if rest := [] if full else [worker for group in groups[_MOST_GROUPS:] for worker in group]:
        how = "`shoal doctor` shows with --all, --mesh, --rank or --host"
        report.append(f"  {counted(len(rest), 'more worker')}, which {how}: {_some(rest)}")
    # A driver that asks for the report is, by now, only in the code that prints it.
    if state.condition == "running" and state.driver.pid != os.getpid():
        report += _group_lines(state, [state.driver], verdict.kind if state.driver in suspects else "", full)
    if state.notes:
        report += ["", *state.notes] if report[-1] else state.notes
    return [printable(line) for line in report[: None if report[-1] else -1]]


def _call_lines(state: State, call: Call, heading: str) -> Iterator[str]:
    missing = state.among(call.missing)
    longest = max((worker.call_seconds for worker in missing if worker.call == call.id), default=0)
    ahead = state.calls.get(call.behind[0]) if call.behind else None
    if call.is_async:  # a worker shows only one of these
        longest = longest or call.seconds
    if longest or ahead:
        progress = f"behind {ahead.title}" if ahead and not longest else f"running for {time_span(longest)}"
    else:
        progress = "queued" if missing else _where(state, call)
    yield f"{heading}: {call.title}, {progress}{', and already failed' if call.failed else ''}"
    if call.finished:
        yield f"  finished      {_some(state.among(call.finished))}"
    if missing:
        yield f"  not finished  {_some(missing)}"


def _where(state: State, call: Call) -> str:
    if call.queue or state.pool_awaited_by(call):
        return f"waiting for {awaited_in(state, call)}"
    return f"on {_some(state.among(call.missing))}" if call.missing else "queued"


def _serving_lines(state: State) -> Iterator[str]:
    for pool in state.pools:
        if not pool.closed:
            running = counted(sum(member.running for member in pool.members), "call")
            serving = f"{len(pool.members_in('serving')):,} of {counted(pool.size, 'member')} serving"
            yield f"Pool '{pool.name}': {serving}; {running} running, {pool.waiting:,} waiting"
    for queue in state.queues:
        if not queue.closed:
            waiting = (
                f"{counted(queue.puts.waiting, 'put')} and {counted(queue.takes.waiting, 'take')} waiting"
            )
            last = f"; last put {time_span(queue.puts.since_last)} ago" if queue.puts.items else ""
            yield f"Queue '{queue.name}': {counted(queue.items, 'item')}; {waiting}{last}"


def _groups(state: State, workers: Sequence[Process], suspects: Set[Process]) -> list[list[Process]]:
    """Suspects first, then the dead as they died, the busy and the idle; and of each, the fewest first."""

    def key(worker: Process) -> Hashable:
        if worker.phase == "dead":
            return worker.mesh, worker.detail, worker in suspects  # alike if they were lost with one host
        doing = (
            (worker.method, whereabouts(worker), not worker.waiting_for)
            if worker.open_calls
            else worker.condition == "stopped"
        )
        return worker.mesh, worker.phase, worker in suspects, doing

    shown = [w for w in workers if w.phase != "stopped" or w in suspects or (w.open_calls and state.ending)]
    return sorted(
        grouped(shown, key),
        key=lambda group: (
            group[0] not in suspects,
            -group[0].seconds if group[0].phase == "dead" else 1,
            not group[0].open_calls,
        ),
    )


def _group_lines(state: State, group: Sequence[Process], suspicion: str, full: bool) -> Iterator[str]:
    """`suspicion` is the verdict's kind, if they are its suspects."""
    first = group[0]
    mark = "> " if suspicion else "  "
    if first.phase == "dead":
        story = f"{mark}{_some(group)} {first.detail}".split("\n")
        yield story[0]
        yield from (f"    {line}" for line in story[1:] if full or suspicion)
        return
    where = f" ({first.identity})" if len(group) == 1 and first.pid else ""
    if group[1:] and first.host and all(worker.host == first.host for worker in group):
        where = f" (on {first.host})"
    yield f"{mark}{_some(group)}{where}: {_activity(state, group)}"
    if first.open_calls or first.phase != "idle" or suspicion == "unresponsive":
        yield from _stack_lines(first.stack, full)
    if full:
        others = [("thread", stack) for stack in first.threads[1:]] + [
            ("task", stack) for stack in first.tasks
        ]
        for alike in grouped(
            [other for other in others if other[1] not in (first.stack, ())], lambda other: other
        ):
            kind, stack = alike[0]
            yield f"    {f'{len(alike)} other {kind}s' if alike[1:] else f'another {kind}'}:"
            yield from _stack_lines(stack, full)


def _activity(state: State, group: Sequence[Process]) -> str:
    first = group[0]
    awaited = state.calls.get(first.waiting_for)
    condition = (
        f"waiting for {awaited.title}" if awaited and first.condition != "stopped" else first.condition
    )
    if not first.id:
        return condition
    if first.has_ended:
        ran = f"{time_span(first.call_seconds)} into {first.method}()" if first.open_calls else "idle"
        return f"was {ran} when it was stopped"
    took = time_span(max(worker.seconds for worker in group))
    if first.phase == "idle":
        return f"{'stopped, and ' if condition == 'stopped' else ''}idle for {took}, {first.detail}"
    doing = f"running {first.detail}," if first.phase not in STARTING else first.phase
    doing += f" {first.detail}," if first.phase == "waiting" else ""
    return f"{doing} for {took}" + (f"; {condition}" if condition else "")


def _stack_lines(stack: Stack, full: bool) -> Iterator[str]:
    """Outermost first, as in a traceback: the user's last frames, and the library function under them."""
    if not full:
        kept = [frame for frame in stack if frame.owner == "user"][:_MOST_USER_FRAMES] or list(
            stack[:_MOST_USER_FRAMES]
        )
        stack = tuple(kept if not stack or stack[0] in kept else [stack[0], *kept])
    for frame in reversed(stack):
        yield f"      {frame.place}{_source_of(frame)}"


def _source_of(frame: Frame) -> str:
    source = frame.source if frame.owner == "user" else ""
    return f": {_shortened(source, _LONGEST_SOURCE)}" if source else ""


def _some(processes: Sequence[Process]) -> str:
    return _shortened(names(processes), _LONGEST_NAMES)


def _shortened(text: str, limit: int) -> str:
    return text if len(text) <= limit else text[: limit - 3] + "..."
