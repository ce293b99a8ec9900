"""What the meshes and the GPUs have used, summed over the hosts, as charts and cells."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from shoal._observe.records.runs import Run
from shoal._observe.records.state import State
from shoal._observe.records.usage import Gpu, Sample, usage_of

_CHART_POINTS = 60
_MOST_HISTORIES = 32  # of hosts, to read again at each look
_MOST_SAMPLES = 8192  # of all hosts, to read once
_MOST_SINGLE, _MOST_FOLDED = 1024, 640  # cells, as in cells.js


class _Moment(NamedTuple):
    meshes: dict[str, tuple[float, int, int]]  # cores, bytes and threads
    gpus: tuple[float, int] | None  # the mean busy share, and bytes


class Usage:
    """A live run with many hosts gives only its latest samples, so its charts begin at the first look."""

    def __init__(self) -> None:
        self._moments: list[_Moment] = []
        self._devices: list[tuple[str, Gpu]] = []
        self._looks, self._stride = 0, 1

    def update(self, run: Run, state: State) -> None:
        hosts = len(state.hosts) + 1
        if hosts <= _MOST_HISTORIES or state.condition in ("ended", "lost"):
            most = max(2, min(_CHART_POINTS, _MOST_SAMPLES // hosts))
            moments = _at_even_times(usage_of(run, most, state.hosts), most)
            self._moments = list(map(_summed, moments))
        else:
            moments = [usage_of(run, 1, state.hosts)]
            self._add(_summed(moments[0]))
        last = next((moment for moment in reversed(moments) if any(one.gpus for one in moment)), [])
        numbers = {name: number for number, name in state.hosts.items()}
        in_order = sorted(last, key=lambda sample: numbers.get(sample.host, 0))
        self._devices = [(sample.host, gpu) for sample in in_order for gpu in sample.gpus]

    def of_mesh(self, name: str) -> list[tuple[float, int, int]]:
        is_known = any(name in moment.meshes for moment in self._moments)
        return [moment.meshes.get(name, (0, 0, 0)) for moment in self._moments] if is_known else []

    def of_gpus(self) -> dict[str, Any] | None:
        if not (devices := self._devices):
            return None
        each = 1 if len(devices) <= _MOST_SINGLE else 1 << ((len(devices) - 1) // _MOST_FOLDED).bit_length()
        return {
            "count": len(devices),
            "names": list(dict.fromkeys(gpu.name for _, gpu in devices)),
            "cells": [_cell(devices[start : start + each]) for start in range(0, len(devices), each)],
            "usage": [moment.gpus for moment in self._moments if moment.gpus],
        }

    def _add(self, latest: _Moment) -> None:
        """It keeps the latest, and one of each `stride` before."""
        if self._moments and (self._looks - 1) % self._stride:
            self._moments.pop()
        self._moments.append(latest)
        self._looks += 1
        if len(self._moments) > _CHART_POINTS:
            self._moments, self._stride = self._moments[::2], 2 * self._stride


def _at_even_times(samples: Sequence[Sample], most: int) -> list[list[Sample]]:
    """At each, up to the last, every host's latest sample."""
    if not samples:
        return []
    step = (samples[-1].time - samples[0].time) / most or 1
    places = [(sample.time - samples[0].time) // step for sample in samples]
    latest: dict[str, Sample] = {}
    moments = []
    for sample, place, following in zip(samples, places, [*places[1:], None], strict=True):
        latest[sample.host] = sample
        if place != following:
            moments.append(list(latest.values()))
    return moments


def _summed(samples: Sequence[Sample]) -> _Moment:
    meshes: dict[str, tuple[float, int, int]] = {}
    for use in (use for sample in samples for use in sample.meshes.values()):
        cores, size, threads = meshes.get(use.name, (0, 0, 0))
        meshes[use.name] = round(cores + use.cores, 3), size + use.resident_bytes, threads + use.threads
    if not (gpus := [gpu for sample in samples for gpu in sample.gpus]):
        return _Moment(meshes, None)
    return _Moment(
        meshes, (round(sum(gpu.busy for gpu in gpus) / len(gpus), 3), sum(gpu.used_bytes for gpu in gpus))
    )


def _cell(devices: Sequence[tuple[str, Gpu]]) -> list[Any]:
    """The least busy of them, and how many they are."""
    host, gpu = min(devices, key=lambda device: device[1].busy)
    return [host, *gpu, len(devices)]
