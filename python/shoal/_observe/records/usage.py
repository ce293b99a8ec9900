"""Reads what each host's meshes have used. docs/run-folder.md gives the format."""

import contextlib
import json
import os
import re
from collections.abc import Mapping
from typing import NamedTuple, TypedDict

from . import schema
from .runs import Run

_HEADER = b"shoal-usage 1"
_LATEST_BYTES = 8192  # several lines, unless a host has very many meshes
_FILE = re.compile(r"host-(\d+)\.usage")


class Use(NamedTuple):
    name: str
    cores: float
    resident_bytes: int
    threads: int


class Gpu(NamedTuple):
    index: int  # type: ignore[assignment]
    name: str
    busy: float
    used_bytes: int
    total_bytes: int


class Sample(NamedTuple):
    time: float  # since the run began
    host: str  # unless it is the driver's
    meshes: dict[str, Use]  # the driver's name is empty
    gpus: list[Gpu]


class _SavedSample(TypedDict):
    monotonic_ns: int
    meshes: list[Use]
    gpus: list[Gpu]


def usage_of(run: Run, most: int = 300, hosts: Mapping[int, str] | None = None) -> list[Sample]:
    """For each host up to `most`, spread over its record and ending with the latest. `hosts` is a state's."""
    if hosts:
        run.fetch(".usage", tail_bytes=_LATEST_BYTES if most == 1 else 0)
    numbers = sorted(int(found[1]) for name in os.listdir(run.folder) if (found := _FILE.fullmatch(name)))
    names = {0: "", **(hosts or {})}
    samples = []
    for number in numbers:
        path = os.path.join(run.folder, f"host-{number}.usage")
        lines = (
            _lines_in(path, _LATEST_BYTES)[-1:]
            if most == 1
            else [*_lines_in(path + ".old"), *_lines_in(path)]
        )
        for line in lines[:: -(len(lines) // most + 1)][::-1]:
            with contextlib.suppress(ValueError, RecursionError):
                samples.append(_sample_of(run, names.get(number, f"host {number}"), line))
    return sorted(samples, key=lambda sample: sample.time)


def _lines_in(path: str, last_bytes: int | None = None) -> list[bytes]:
    """The whole ones. With `last_bytes`, it may leave out those that begin earlier."""
    try:
        with open(path, "rb") as file:
            if file.readline() != _HEADER + b"\n":
                return []
            skipped = max(0, os.fstat(file.fileno()).st_size - file.tell() - last_bytes) if last_bytes else 0
            file.seek(skipped, os.SEEK_CUR)
            lines = file.read().split(b"\n")[bool(skipped) : -1]
    except OSError:
        return []
    return lines or (_lines_in(path) if skipped else [])


def _sample_of(run: Run, host: str, line: bytes) -> Sample:
    record = json.loads(line)
    schema.check(record, _SavedSample)
    return Sample(
        (record["monotonic_ns"] - run.started_monotonic_ns) / 1e9,
        host,
        {mesh["name"]: Use(*(mesh[key] for key in Use._fields)) for mesh in record["meshes"]},
        [Gpu(*(gpu[key] for key in Gpu._fields)) for gpu in record["gpus"]],
    )
