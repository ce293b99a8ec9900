"""What a run has logged of its learning, and the runs that may be drawn beside it."""

import contextlib
import functools
import os
from dataclasses import asdict
from typing import Any

from shoal._errors import Error
from shoal._observe.monitor.bottleneck import bottleneck_of
from shoal._observe.records import run_folder
from shoal._observe.records.driver_log import DRIVER_LOG
from shoal._observe.records.episodes import EPISODES
from shoal._observe.records.events import OtherFormat
from shoal._observe.records.figures import FIGURES, FollowedCurves
from shoal._observe.records.runs import BadRun, Run
from shoal._observe.records.state import State

from .charts import charts_of
from .episodes import EpisodeIndex
from .query import MOST_BESIDE, Query

_MARK_PIXELS = 6


class Learning:
    def __init__(self, run: Run) -> None:
        self._run = run
        self._curves = FollowedCurves(run.folder)
        self._episodes = EpisodeIndex(run.folder)
        self._curves_in = functools.lru_cache(MOST_BESIDE)(FollowedCurves)
        self._run_at = functools.lru_cache(1024)(Run.at)

    def overview(self, state: State) -> dict[str, Any] | None:
        """None if it has logged nothing. Figures that cannot be read leave the rest of the page as it is."""
        folder, trouble = self._run.folder, None
        try:
            self._curves.update()
        except (OtherFormat, OSError) as error:
            trouble = str(error)
        curves, has_episodes = self._curves.curves, os.path.exists(EPISODES.path(folder))
        has_output = any(os.path.exists(os.path.join(folder, DRIVER_LOG + end)) for end in ("", ".old"))
        if not (curves.points or has_episodes or has_output or trouble):
            return None
        bottleneck = bottleneck_of(curves, state)
        return {
            "step": curves.marks[-1].step if curves.marks else None,
            "bottleneck": bottleneck and asdict(bottleneck),
            "has_episodes": has_episodes,
            "has_output": has_output,
            "trouble": trouble,
        }

    def charts(self, query: Query) -> dict[str, Any]:
        others = self._others()
        beside, runs = [], [self._curves.curves]
        for run in (others[id] for id in query.beside if id in others):
            with contextlib.suppress(OtherFormat, OSError):
                runs.append(self._curves_in(run.folder).update())
                beside.append(run.id)
        return {
            "charts": charts_of(runs, query.first, query.last),
            "beside": beside,
            "others": [{"id": run.id, "name": run.name, "started": run.started} for run in others.values()],
            "rollbacks": sorted({rollback.step for rollback in runs[0].rollbacks}),
        }

    def episodes(self, query: Query) -> dict[str, Any]:
        try:
            return self._episodes.answer(query, self._curves.curves.rollbacks)
        except (OtherFormat, OSError) as error:
            raise BadRun(str(error)) from None

    def marks(self, since: float, until: float, pixels: int) -> list[tuple[float, int, bool]]:
        """When steps were logged, a few pixels apart, and whether the run had gone back to make each."""
        apart, start = _MARK_PIXELS * (until - since) / pixels, self._run.started_monotonic_ns
        places: dict[int, tuple[float, int, bool]] = {}
        before = -1
        for monotonic_ns, step in self._curves.curves.marks:
            if since <= (time := (monotonic_ns - start) / 1e9) <= until:
                place = int(time // apart)
                if place not in places or not places[place][2]:
                    places[place] = time, step, step < before
            before = step
        return sorted(places.values())

    def _others(self) -> dict[str, Run]:
        """With figures, the latest first: the user's, and any that were copied to the same place as this."""
        folders = []
        with contextlib.suppress(Error):
            folders += run_folder.run_folders()
        with contextlib.suppress(OSError), os.scandir(os.path.dirname(self._run.folder)) as entries:
            folders += [entry.path for entry in entries]
        runs = []
        for folder in dict.fromkeys(folders):
            with contextlib.suppress(BadRun):
                if os.path.exists(FIGURES.path(folder)):
                    runs.append(self._run_at(folder))
        return {run.id: run for run in sorted(runs, key=lambda run: -run.started) if run.id != self._run.id}
