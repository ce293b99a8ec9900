"""Reads what stand_ins/witness.py notes."""

import collections
import json
from pathlib import Path


def read(folder, role):
    """The notes of each process of that role, by its pid."""
    paths = sorted(Path(folder).glob(f"{role}-*.jsonl"))
    return {int(path.stem.partition("-")[2]): notes for path in paths if (notes := _whole_lines(path))}


def joined(notes):
    """Each tensor's hash, from one note of each rank. Replicas count once, if they are equal."""
    hashes = collections.Counter()
    for name, _, value in {tuple(shard) for note in notes for shard in note["shards"]}:
        hashes[name] = (hashes[name] + value) % 2**64
    return dict(hashes)


def _whole_lines(path):
    return [json.loads(line) for line in path.read_text().split("\n")[:-1]]
