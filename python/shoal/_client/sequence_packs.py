"""Plans a trainer's forward passes."""

from collections.abc import Iterable

from .. import _core


def pack(
    prompts: Iterable[int], completions: Iterable[Iterable[int]], budget: int
) -> list[list[tuple[int, int]]]:
    """Deals completions into few forward passes of at most `budget` tokens, with no padding.

    Args:
        prompts: The length of each group's prompt, which counts once in each pass that the group is in.
        completions: For each group, the lengths of its completions. Those of length 0 are left out.
        budget: Only a completion that exceeds it with its prompt gets a larger pass, of its own.

    Returns:
        For each pass, its (group, completion) indices in ascending order. A group that fits is not split.
    """
    heads, groups = list(prompts), [list(group) for group in completions]
    if budget < 1:
        raise ValueError(f"budget must be at least 1 token, not {budget}")
    if (shortest := min(min(lengths, default=0) for lengths in (heads, *groups))) < 0:
        raise ValueError(f"a length cannot be {shortest}")
    return _core.plan_packs(heads, groups, budget)
