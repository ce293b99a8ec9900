"""One run of the recipe, seen from outside."""

import contextlib
import json
import os
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path
from unittest import mock

from drivers import Driver
from recipes.conftest import lines_of, write_rows
from recipes.doors import save_door_model

from ..run import Violation
from .audit import BOUND, ENDLESS, GROUP, PROMPTS, ROWS, Accounts

FLAGS = f"""
    --model=model --data=rows.jsonl --environment=game.py:Game --reward=game.py:noise --out=out --resume
    --prompts={PROMPTS} --group={GROUP} --staleness={BOUND} --held-out=2 --max-turns=6
    --lr=1e-4 --dtype=float32
"""
TESTS = Path(__file__).parents[2]


class Training:
    def __init__(self, folder, flags, patience, stage=None):
        """With a stage, it runs on test hosts."""
        self.folder, self._flags, self._patience, self._stage = folder, flags, patience, stage
        save_door_model(folder / "model")
        write_rows(folder / "rows.jsonl", [{"prompt": f"Game {at}.", "number": at} for at in range(ROWS)])
        shutil.copy(Path(__file__).with_name("game.py"), folder)
        (folder / "restarts").touch()
        self._variables = {
            "PYTHONPATH": os.pathsep.join([str(TESTS), *filter(None, [os.getenv("PYTHONPATH")])]),
            "SHOAL_RUNS_DIR": str(folder / "runs"),
        }
        self._totals = []
        self._start()

    def figures(self):
        """Of the last step."""
        file = self.folder / "out/metrics.jsonl"
        with contextlib.suppress(FileNotFoundError), file.open("rb") as metrics:
            metrics.seek(max(0, file.stat().st_size - 8192))
            for line in reversed(metrics.read().split(b"\n")[1:-1]):
                if "reward" in (figures := json.loads(line)):
                    return figures
        return {"step": 0}

    def shoal(self, *words):
        command = [sys.executable, "-m", "shoal", *words]
        return subprocess.check_output(command, env=os.environ | self._variables, text=True)

    def workers(self, role=None):
        workers = json.loads(self.shoal("status", "--json"))["workers"]
        return [
            one for one in workers if role in (None, one["mesh"]) and one["phase"] not in ("dead", "stopped")
        ]

    def until(self, what, condition):
        deadline = time.monotonic() + self._patience
        while not condition():
            if (status := self.driver.process.poll()) is not None:
                raise Violation(f"the run ended with {status}, in the wait for {what}")
            if time.monotonic() > deadline:
                raise Violation(f"hang: no {what} in {self._patience:g} s")
            time.sleep(0.2)

    def go_on(self, steps=BOUND + 2):
        """Until all that was open has been trained on, and every worker serves."""
        last = self.figures()["step"] + steps
        self.until(f"step {last}", lambda: self.figures()["step"] >= last)
        self.until("whole pools", lambda: all(one["phase"] in ("idle", "running") for one in self.workers()))

    def preempt_and_resume(self):
        self.driver.process.terminate()
        self._wait_for_the_end(128 + signal.SIGTERM)
        self._start()
        last = self.figures()["step"]
        self.until("resume", lambda: self.figures()["step"] > last)

    def finish(self):
        (self.folder / "finish").touch()
        self._wait_for_the_end(0)
        return Accounts.read(self.folder, self._totals)

    def close(self):
        self.driver.end()

    def _start(self):
        arguments = "-m", "chaos.grpo.program", *FLAGS.split(), *self._flags, f"--steps={ENDLESS}"
        variables, prepare = self._variables, None
        if self._stage:
            variables, prepare = variables | self._stage.host_variables("chain"), self._stage.bed.login.enter
        with mock.patch.dict(os.environ, variables):
            self.driver = Driver(self.folder, arguments, prepare)
        self._drain = subprocess.Popen(["cat"], stdin=self.driver.process.stdout, stdout=subprocess.DEVNULL)

    def _wait_for_the_end(self, wanted):
        if (status := self.driver.process.wait(self._patience)) != wanted:
            raise Violation(f"the run ended with {status}, not {wanted}")
        self.driver.wait_until_nothing_is_left()
        self._drain.wait()
        self.driver.end()
        [*_, checkpoint] = sorted((self.folder / "out/checkpoints").iterdir(), key=os.path.getmtime)
        unused = json.loads((checkpoint / "checkpoint.json").read_text())["place"]["unused"]
        last = lines_of(self.folder / "out/metrics.jsonl", "reward")[-1]
        self._totals.append(last | {"open": len(unused)})
