"""Any reward will do that differs within a group."""

import zlib


def reward_func(queries, prompts, labels):
    return {"rewards": zlib.crc32(queries[0].encode()) / 2**32}
