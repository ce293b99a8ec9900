"""The core's deltas (src/shoal/memory/delta.h) in torch's operations, for bytes that may be on a GPU."""

import torch

from shoal._errors import Error

WORDS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}  # by item size

_GAP_BYTES = 2
_LONGEST_STEP = 1 << 16  # from one entry's element to the next one's


def make_delta(before: torch.Tensor, now: torch.Tensor, item_size: int) -> torch.Tensor | None:
    """None if it would be no smaller than `now`."""
    most = (len(now) - 1) // (_GAP_BYTES + item_size)
    differs = now.view(WORDS[item_size]) != before.view(WORDS[item_size])
    if int(differs.count_nonzero()) > most:  # before they cost eight bytes each
        return None
    changed = differs.nonzero().flatten()
    if not len(changed):
        return now.new_empty(0)
    passed_over = changed.diff(prepend=changed.new_full([1], -1)) - 1
    # Unchanged elements bridge a gap that is too long.
    entries = (passed_over // _LONGEST_STEP + 1).cumsum(0)
    if (count := int(entries[-1])) > most:
        return None
    gaps = changed.new_full([count], _LONGEST_STEP - 1)
    gaps[entries - 1] = passed_over % _LONGEST_STEP
    low_bytes = gaps.view(torch.uint8).view(count, -1)[:, :_GAP_BYTES]
    return torch.cat([low_bytes, now.view(-1, item_size)[_places_of(gaps)]], 1).flatten()


def apply_delta(array: torch.Tensor, delta: torch.Tensor, item_size: int) -> None:
    entries, items = delta.view(-1, _GAP_BYTES + item_size), array.view(-1, item_size)
    places = _places_of(entries[:, 0].long() + 256 * entries[:, 1].long())
    if len(places) and int(places[-1]) >= len(items):  # on a GPU, that would break CUDA for the process
        raise Error("a delta reaches past its array")
    items[places] = entries[:, _GAP_BYTES:]


def _places_of(gaps: torch.Tensor) -> torch.Tensor:
    return (gaps + 1).cumsum(0) - 1
