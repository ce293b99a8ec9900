"""Which of a pool's members is stuck, and how."""

from shoal._util.words import fine_span, time_span

from ..records.events import CALL_NUMBERS
from ..records.serving import Member, Pool
from ..records.state import Process, State, names, only_waits
from .kinds import Verdict
from .pace import QUIET_SECONDS, Pace, quiet_seconds
from .wording import are, at, is_doing, out_of_reach, resuming


def trouble_of(state: State, pace: Pace, pool: Pool, member: Member) -> Verdict | None:
    """It makes do without stacks and calls, and says more with them."""
    if state.condition != "running" or member.phase == "ended":
        return None
    workers = [worker for worker in state.among(member.workers) if not worker.has_ended]
    where = f"In pool '{pool.name}',"
    if silent := [worker for worker in workers if worker.is_silent]:
        text = f"{where} {are(silent)} {out_of_reach(silent)}."
        return Verdict("silent-host", text, [worker for worker in silent if not worker.behind])
    if frozen := [worker for worker in workers if worker.condition == "stopped"]:
        text = f"{where} {are(frozen)} stopped, by SIGSTOP or a debugger. {resuming(frozen)}"
        return Verdict("stopped", text, frozen)
    if member.phase not in ("serving", "leaving"):
        return None
    # One that waits for a call is explained by that call.
    still = [one for one in workers if quiet_seconds(one) >= QUIET_SECONDS and not one.waiting_for]
    if deaf := [worker for worker in still if _blocks_its_loop(state, member, worker)]:
        text = f"{where} {is_doing(deaf)}, which blocks the event loop, so no other call runs there."
        return Verdict("blocked-loop", f"{text} Move blocking work to asyncio.to_thread().", deaf)
    late = [worker for worker in still if worker.open_calls and pace.is_overdue(worker)]
    # A long async call is in nobody's way while its member has room.
    if late and (member.is_blocked or (pool.waiting and not pool.has_room_in(member))):
        first = late[0]
        call = state.calls.get(first.call)
        if call and state.has_made_calls(call):
            return None
        text = (
            f"{where} {names(late)} {'have' if late[1:] else 'has'} been in {first.method}() for "
            f"{time_span(first.call_seconds)}{at(first)}. The longest that finished took "
            f"{fine_span(pace.longest_like(first) or 0)}."
        )
        return Verdict("stuck-member", text, late, call)
    return None


def _blocks_its_loop(state: State, member: Member, worker: Process) -> bool:
    call = state.calls.get(worker.call)
    is_in_call = any(one["kind"] in CALL_NUMBERS for one in worker.open)
    if (is_in_call and not (call and call.is_async)) or only_waits(worker.main_stack):
        return False
    # Computing between two awaits is no fault, unless the member has failed to take a call.
    return member.is_blocked or worker.condition == "blocked"
