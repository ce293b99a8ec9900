"""Answers the page's queries from the latest look at a run."""

import os
import threading
import time
from typing import Any

from shoal import _core
from shoal._observe.monitor.health import HealthMonitor
from shoal._observe.records.runs import BadRun, Run
from shoal._observe.records.state import Process

from .lanes import row_of
from .learning import Learning
from .overview import overview_of
from .query import Query
from .rank import Tails, details_of
from .usage import Usage

_PATIENCE_SECONDS = 0.25


class Viewer:
    def __init__(self, run: Run) -> None:
        self._lock = threading.Lock()
        self._run = run
        self._monitor = HealthMonitor(run)
        self._tails = Tails(run)
        self._learning = Learning(run)
        self._usage = Usage()
        self._is_final = False
        self._look()

    def answer(self, query: Query) -> dict[str, Any]:
        """Costs are in CPU time, so that a crowded host does not slow the page's pace."""
        with self._lock:
            began = time.thread_time()
            if not os.path.isdir(self._run.folder):
                raise BadRun(f"{self._run.folder} has been deleted")
            answer: dict[str, Any] = {}
            if query.look:
                _core.without_collecting(self._look)  # which drops the last look's objects too
                more = {"is_final": self._is_final, "learning": self._logged}
                answer["overview"] = overview_of(self._seen, self._usage) | more
            if query.rank is not None and (incarnations := self._incarnations.get(query.rank)):
                answer["rank"] = details_of(self._seen, incarnations) | {"log": self._tails.of(incarnations)}
            if query.charts:
                answer["charts"] = self._learning.charts(query)
                answer["output"] = self._tails.of(self._incarnations[0])
            if query.episodes:
                answer["episodes"] = self._learning.episodes(query)
            answer["cost"] = time.thread_time() - began
            if query.rows:
                answer["timeline"] = self._timeline(query)
            return answer

    def _look(self) -> None:
        if self._is_final:
            return
        had_agent = self._run.is_running  # asked first: an ending run still writes its records
        self._seen = self._monitor.look()
        state = self._seen.state
        self._is_final = not had_agent and state.condition in ("ended", "lost")
        self._logged = self._learning.overview(state)
        self._usage.update(self._seen.run, state)
        self._incarnations: dict[int, list[Process]] = {0: [state.driver]}
        for _, worker in sorted(state.workers.items()):
            self._incarnations.setdefault(worker.origin, []).append(worker)

    def _timeline(self, query: Query) -> dict[str, Any]:
        """Rows that there is no time for are left out, and the page asks again if it still wants them."""
        began = time.thread_time()
        run, state = self._seen.run, self._seen.state
        until = query.until or max(run.age(state), 1e-3)
        since = max(0.0, until - (query.length or until))
        run.fetch(".events", [one for origin in query.rows for one in self._incarnations.get(origin, ())])
        rows = {}
        for origin in query.rows:
            incarnations = self._incarnations.get(origin)
            rows[origin] = (
                row_of(run, state, incarnations, since, until, query.pixels) if incarnations else {}
            )
            if time.thread_time() - began > _PATIENCE_SECONDS:
                break
        steps = self._learning.marks(since, until, query.pixels)
        cost = time.thread_time() - began
        return {"since": since, "until": until, "rows": rows, "steps": steps, "cost": cost}
