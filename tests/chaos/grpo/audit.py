"""What must hold of a run that has ended, whatever happened to it."""

import json
from collections import Counter
from dataclasses import dataclass

from recipes.conftest import lines_of

ROWS, PROMPTS, GROUP, BOUND = 500, 4, 4, 2
ENDLESS = 10**9  # steps
LEARNT_FILE = "learnt.json"


@dataclass
class Accounts:
    batches: list[dict]  # the lines of batches.jsonl, with each row as its number
    learnt: Counter  # each row's episodes in the final model
    started: Counter  # each row's episodes that an environment saw start
    failed: int  # episodes that the final model's steps report as failed
    repeated: int  # episodes of the groups that the run reports to have given up, or played again
    restarted: int  # episodes that began anew within their group, since their environment was lost

    @classmethod
    def read(cls, folder, totals):
        """`totals` has the last figures of each start of the run, and how many groups it left open."""
        out = folder / "out"
        steps = lines_of(out / "metrics.jsonl", "reward")
        batches = lines_of(out / "batches.jsonl", "step")
        for batch in batches:
            batch["rows"] = [int(place.split()[-1]) - 1 for place in batch["rows"]]
        groups = sum(one["abandoned_groups"] + one["replayed_groups"] + one["open"] for one in totals)
        tried = Counter({0: len(totals)})  # each start of the run checks the environment with the first row
        return cls(
            batches,
            Counter(dict(enumerate(json.loads((out / "model" / LEARNT_FILE).read_text())))),
            Counter(map(int, (folder / "starts").read_text().split())) - tried,
            sum(line["episode_failures"] for line in steps),
            groups * GROUP,
            (folder / "restarts").stat().st_size,
        )

    def complaints(self):
        steps = [batch["step"] for batch in self.batches]
        if steps != list(range(1, len(steps) + 1)):
            yield "steps out of order"
        positions = Counter(position for batch in self.batches for position in batch["positions"])
        if twice := [position for position, count in positions.items() if count > 1]:
            yield f"prompts repeated: {twice[:10]}"
        if skipped := sorted(set(range(len(steps) * PROMPTS)) - positions.keys()):
            yield f"prompts skipped: {skipped[:10]}"
        if late := [batch["step"] for batch in self.batches if max(_ages(batch), default=0) > BOUND]:
            yield f"beyond the bound: steps {late[:10]}"

        due = Counter(row for batch in self.batches for row in batch["rows"] * GROUP)
        if extra := self.learnt - due:
            yield f"learnt twice: {dict(extra)}"
        if (missing := (due - self.learnt).total()) > self.failed:
            yield f"lost uncounted: {missing} episodes are not in the model, and {self.failed} failed"
        again = sum(max(0, self.started[row] - count) for row, count in due.items()) - self.restarted
        if again > self.repeated:
            yield f"played again uncounted: {again} episodes, and the run reports {self.repeated}"

    def summary(self):
        ages = Counter(age for batch in self.batches for age in _ages(batch))
        return (
            f"{len(self.batches)} steps; {self.started.total()} episodes started, {self.learnt.total()} in "
            f"the model, {self.failed} failed, {self.repeated} reported as given up or played again, "
            f"{self.restarted} restarted; groups by staleness {dict(sorted(ages.items()))}"
        )


def _ages(batch):
    return [batch["step"] - 1 - version for version in batch["versions"] if version is not None]
