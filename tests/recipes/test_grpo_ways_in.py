"""`shoal grpo` with --tools, --environment and --agent: it learns, stops or refuses."""

import pytest
from recipes.doors import DOORS, assert_learnt, train

WAYS = {
    "tools": [f"--tools={DOORS}:open_door", f"--reward={DOORS}:found", "--max-turns=2"],
    "environment": [f"--environment={DOORS}:Doors", "--max-turns=2"],
    "agent": [f"--agent={DOORS}:with_openai"],
}


@pytest.mark.timeout(300)
@pytest.mark.parametrize(
    "way", [pytest.param(way, marks=[pytest.mark.slow] * (way != "agent")) for way in WAYS]
)
def test_each_way_learns(tmp_path, way):
    train(tmp_path, *WAYS[way])
    assert_learnt(tmp_path)
