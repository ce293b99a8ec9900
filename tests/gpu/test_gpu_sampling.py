"""The sampling engine's CUDA graphs. Without a GPU it runs on the CPU, which only tries out this test."""

import pytest
import torch
from gpu_actors import IS_REAL

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("family", ["llama", "gemma3_text"])
@pytest.mark.parametrize(("dtype", "atol"), [(torch.float32, 1e-3), (torch.bfloat16, 0.2)])
def test_graphs_follow_a_push(family, dtype, atol):
    from rollouts.test_transformers_engine import (
        assert_as_plain_passes,
        engine_of,
        finish,
        model_of,
        next_turn,
        request,
    )

    engine = engine_of(model := model_of(family).to("cuda" if IS_REAL else "cpu", dtype))
    for _ in range(2):
        first = finish(engine, request(60, limit=20), request(3, copies=9))
        assert not IS_REAL or engine.runner._graphs._captured
        assert_as_plain_passes(model, first + finish(engine, *map(next_turn, first)), atol)
        for weight in model.parameters():
            weight.detach().mul_(0.8)
        engine.weights_changed()
