"""The sampling engine's CUDA graphs. Without a GPU it runs on the CPU, which only tries out this test."""

import pytest
import torch
from gpu_actors import IS_REAL

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("family", ["llama", "gemma3_text"])
@pytest.mark.parametrize(("dtype", "atol"), [(torch.float32, 1e-3), (torch.bfloat16, 0.2)])
def test_graphs_follow_a_push(family, dtype, atol):
    from recipes.test_grpo_engine import assert_as_plain_passes, engine_of, finish, model_of, request

    engine = engine_of(model := model_of(family).to("cuda" if IS_REAL else "cpu", dtype))
    for _ in range(2):
        assert_as_plain_passes(model, finish(engine, request(60, limit=20), request(3, copies=9)), atol)
        assert not IS_REAL or engine.runner._graphs._captured
        for weight in model.parameters():
            weight.detach().mul_(0.8)
        engine.weights_changed()
