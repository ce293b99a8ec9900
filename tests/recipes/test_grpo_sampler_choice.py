"""Which sampler a run takes. tests/integrations/test_vllm.py has the runs on vLLM."""

import json

import pytest

from shoal.recipes import grpo
from shoal.recipes.grpo._sampling import sampler_mesh


@pytest.mark.parametrize(
    ("settings", "is_installed", "expected"),
    [
        ({"device": "cuda"}, True, True),
        ({"device": "cuda", "sampler": "auto"}, True, True),
        ({"device": "cuda"}, False, False),
        ({"device": "cuda", "sampler": "transformers"}, True, False),
        ({}, True, False),
        ({"sampler": "vllm"}, True, True),
        ({"tensor_parallel": 2}, True, True),
    ],
)
def test_vllm_is_the_default_on_a_gpu_that_has_it(monkeypatch, settings, is_installed, expected):
    monkeypatch.setattr(sampler_mesh, "find_spec", lambda _: object() if is_installed else None)
    assert sampler_mesh.tries_vllm(grpo.Options(**settings)) == expected


@pytest.mark.parametrize("saved", ["transformers", "vllm", None])
def test_a_resumed_run_keeps_its_sampler(tmp_path, saved):
    (tmp_path / "options.json").write_text(json.dumps({"sampler": saved}))
    assert grpo.Options(out=tmp_path, resume=True, device="cuda").sampler == saved
    assert grpo.Options(out=tmp_path, resume=True, sampler="auto").sampler == "auto"
