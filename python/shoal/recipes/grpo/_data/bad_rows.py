"""The rows of a prompt file that cannot be trained on."""

import contextlib
import itertools
import re
from collections.abc import Iterator
from pathlib import Path

from shoal.recipes import BadInput
from shoal.recipes._console import warn


class BadRows:
    def __init__(self, path: Path) -> None:
        self.faults: list[str] = []  # each as "PATH, line N: cause"
        self._fault = re.compile(rf"(?s){re.escape(str(path))}, (\w+) (\d+)(.*)")

    @contextlib.contextmanager
    def noting(self, place: str) -> Iterator[None]:
        """Takes a `BadInput` for that row's fault."""
        try:
            yield
        except BadInput as error:
            self.faults.append(f"{place}: {error}")

    def settle(self, good: int, *, skip: bool) -> None:
        """List them all, in an error unless they are to be skipped."""
        if not self.faults:
            return
        count = f"{len(self.faults):,} of {len(self.faults) + good:,} rows"
        if skip and good:
            warn("\n  ".join([f"Skipping {count}:", *self._by_cause()]))
            return
        causes = ". ".join(self._by_cause(numbered=bool(good)))
        advice = ". Mend them, or add --skip-bad-rows to go on without them" if good else ""
        raise BadInput(f"{count} cannot be used. {causes}{advice}")

    def _by_cause(self, *, numbered: bool = True) -> list[str]:
        """The first row of each kind in full, and the numbers of the others."""
        kinds: dict[str, list[re.Match[str]]] = {}
        parsed = {fault: self._fault.fullmatch(fault) for fault in self.faults}
        for fault in sorted(filter(None, parsed.values()), key=lambda fault: int(fault[2])):
            kinds.setdefault(re.sub(r"'.*?'|\d+", "", fault[3]), []).append(fault)
        causes = [fault for fault, parts in parsed.items() if not parts]
        for first, *others in kinds.values():
            numbers = _ranges([int(other[2]) for other in others])
            also = f" (likewise {first[1]}{'s' * (len(others) > 1)} {numbers})" if others else ""
            causes.append(first[0] + also * numbered)
        return causes


def _ranges(numbers: list[int]) -> str:
    runs = (list(run) for _, run in itertools.groupby(enumerate(numbers), lambda pair: pair[1] - pair[0]))
    return ", ".join(f"{run[0][1]}-{run[-1][1]}" if len(run) > 1 else str(run[0][1]) for run in runs)
