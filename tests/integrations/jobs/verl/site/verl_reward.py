"""A reward that differs between almost any two answers."""

import zlib


def compute_score(solution_str, **_):
    return zlib.crc32(solution_str.encode()) / 2**32
