"""What every process of a run has done, in a file that Shoal has no part in, and the audit of that."""

import collections
import itertools
import json
import os


class Ledger:
    def __init__(self, path):
        self.path = path
        self._entries, self._read = collections.defaultdict(list), 0

    def __reduce__(self):
        return Ledger, (self.path,)

    def write(self, kind, *fields):
        """In one write, which neither a kill nor another writer can split."""
        file = os.open(self.path, os.O_WRONLY | os.O_APPEND | os.O_CREAT)
        os.write(file, json.dumps([kind, *fields]).encode() + b"\n")
        os.close(file)

    def entries(self, kind):
        with open(self.path, "rb") as file:
            file.seek(self._read)
            *lines, _ = file.read().split(b"\n")
        for line in lines:
            self._read += len(line) + 1
            its_kind, *fields = json.loads(line)
            self._entries[its_kind].append(fields)
        return self._entries[kind]


def complaints(ledger):
    """Of a run that has ended, and whose queue was emptied."""
    return [*_of_calls(ledger), *_of_keys(ledger), *_of_items(ledger), *_of_weights(ledger)]


def summary(ledger):
    missing, lost, in_hand = _balance(ledger)
    calls = len({call for call, *_ in ledger.entries("ran")})
    return (
        f"{calls} calls; {len(ledger.entries('pushed'))} pushes; "
        f"{len(ledger.entries('put'))} items, of which {len(missing)} are missing, "
        f"{lost} reported lost and up to {in_hand} in dead hands"
    )


def _repeated(values):
    return [value for value, count in collections.Counter(values).items() if count > 1]


def _of_calls(ledger):
    runs = collections.Counter(call for call, *_ in ledger.entries("ran"))
    for call, _ in _repeated((call, place) for call, place, _ in ledger.entries("ran")):
        yield f"run twice: call {call}"
    for call, ranks in ledger.entries("returned"):
        if runs[call] != ranks:
            yield f"wrong result: call {call} returned, but ran on {runs[call]} of {ranks} ranks"
    for call, error, started in ledger.entries("failed"):
        if started is False and runs[call]:
            yield f"ran unstarted: call {call} ran, though its {error} says that it never started"


def _of_keys(ledger):
    """A key's calls are named KEY/TURN."""
    pids = collections.defaultdict(list)
    for call, place, pid in ledger.entries("ran"):
        key, _, turn = call.partition("/")
        if turn:
            pids[key, place].append((int(turn), pid))
    moves = {call for call, error, _ in ledger.entries("failed") if error == "KeyMoved"}
    for (key, _), turns in pids.items():
        for (turn, pid), (later, other) in itertools.pairwise(turns):
            if later < turn:
                yield f"out of order: key {key} ran turn {turn} before {later}"
            elif pid != other and moves.isdisjoint(f"{key}/{one}" for one in range(turn + 1, later)):
                yield f"moved unsaid: key {key} went from pid {pid} to {other} at turn {later}"


def _of_weights(ledger):
    """Test hosts share one clock."""
    pushes, stamps_of, held = collections.defaultdict(list), {}, {}
    for pool, version, stamp, moment in ledger.entries("pushed"):
        pushes[pool].append((moment, version))
        if stamp is not None:
            stamps_of[pool, version] = [stamp]
    for pool, pid, born, version, stamps in ledger.entries("served"):
        if (pid, born) not in held:
            held[pid, born] = max((pushed for moment, pushed in pushes[pool] if moment < born), default=0)
        if len(stamps) > 1:
            yield f"torn weights: pid {pid} of pool {pool} served {stamps} as version {version}"
        elif (known := stamps_of.setdefault((pool, version), stamps)) != stamps:
            yield f"unequal weights: version {version} of pool {pool} is {known}, and in pid {pid} {stamps}"
        elif version < held[pid, born]:
            yield f"old weights: pid {pid} of pool {pool} served version {version}, not {held[pid, born]}"
        held[pid, born] = max(version, held[pid, born])


def _of_items(ledger):
    taken = [item for _, items in ledger.entries("took") for item in items]
    for item in _repeated(taken):
        yield f"taken twice: item {item}"
    for item in {item for (item,) in ledger.entries("withdrawn")}.intersection(taken):
        yield f"taken though withdrawn: item {item}"
    missing, lost, in_hand = _balance(ledger)
    if len(missing) > lost + in_hand:
        yield f"lost unsaid: items {missing[:20]}, with {lost} reported and {in_hand} in dead hands"


def _balance(ledger):
    """The items that were put and never taken, how many were reported lost, and how many more may be."""
    taken = {item for _, items in ledger.entries("took") for item in items}
    # A taker can die, or the call that it fed can fail, between getting items and writing them down.
    written = {take for take, _ in ledger.entries("took")}
    written |= {call for call, _, started in ledger.entries("failed") if started is False}
    in_hand = sum(count for take, count in ledger.entries("reading") if take not in written)
    ((lost,),) = ledger.entries("lost")
    return sorted({item for (item,) in ledger.entries("put")} - taken), lost, in_hand
