"""Whole runs of both recipes. Without a GPU they use `--device cpu`, which only tries out these tests."""

from importlib.util import find_spec

import pytest
import torch
from gpu_actors import IS_REAL
from gpu_recipes import ANSWER, figures, run_recipe, save_task

pytestmark = [pytest.mark.slow, pytest.mark.timeout(240)]

DEVICE = f"--device={'cuda' if IS_REAL else 'cpu'}"
STEPS = 12
AUTO = DEVICE, "--colocate", "--prompts=4", "--group=16", "--held-out=8", "--max-new-tokens=2"
GRPO = *AUTO, "--sampler=transformers"
MOST_DRIFT = 0.05  # of a log-probability, from bfloat16


@pytest.fixture(scope="module")
def task(tmp_path_factory):
    return save_task(tmp_path_factory.mktemp("task"))


def check_learnt(out, output):
    """Only the samplers are scored, so this shows that pushes reach them, and `drift` that each did."""
    scores, drifts = figures(out, "held_out"), figures(out, "drift")
    assert (scores[0], scores[STEPS]) == (0, 1)
    assert list(drifts) == list(range(1, STEPS + 1))
    assert max(drifts.values()) < MOST_DRIFT
    assert "through host memory" not in output


def saved_answer(out):
    import transformers

    tokenizer = transformers.AutoTokenizer.from_pretrained(out / "model")
    model = transformers.AutoModelForCausalLM.from_pretrained(out / "model")
    logits = model(tokenizer("please say now", return_tensors="pt").input_ids).logits
    return tokenizer.decode(logits[0, -1].argmax())


@pytest.mark.parametrize("flags", ["--lr=0.001", "--lr=0.001 --kl=0.01", "--lr=0.005 --lora=8"])
def test_grpo_learns(task, tmp_path, flags):
    check_learnt(tmp_path, run_recipe("grpo", tmp_path, *task, *GRPO, f"--steps={STEPS}", *flags.split()))
    assert saved_answer(tmp_path) == ANSWER
    if "--kl" in flags:
        divergences = figures(tmp_path, "kl")
        assert divergences[1] < 0.001 < divergences[STEPS]


@pytest.mark.parametrize("flags", ["--lr=0.001", "--lr=0.001 --fsdp"])
def test_grpo_resumes(task, tmp_path, flags):
    run_recipe("grpo", tmp_path, *task, *GRPO, f"--steps={STEPS - 1}", *flags.split())
    check_learnt(tmp_path, run_recipe("grpo", tmp_path, "--resume", f"--steps={STEPS}"))
    rewards = figures(tmp_path, "reward")
    assert rewards[1] < 0.45 < rewards[STEPS]  # which was sampled from the checkpoint's weights
    assert saved_answer(tmp_path) == ANSWER


@pytest.mark.skipif(not (IS_REAL and find_spec("vllm")), reason="needs a GPU and vLLM")
@pytest.mark.parametrize(
    "flags",
    [
        "--lr=0.001 --top-p=0.95 --temperature=1.2",
        "--lr=0.005 --lora=8",
        "--lr=0.001 --staleness=1",
        "--lr=0.001 --tensor-parallel=2 --trainers=2 --fsdp",
    ],
)
def test_grpo_learns_on_vllm_by_default(task, tmp_path, monkeypatch, flags):
    if "--tensor-parallel" in flags and torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    monkeypatch.setenv("VLLM_LOGGING_LEVEL", "INFO")
    output = run_recipe("grpo", tmp_path, *task, *AUTO, f"--steps={STEPS}", *flags.split())
    assert "Sampling with transformers" not in output
    assert "Graph capturing finished" in output
    if "--staleness" in flags:  # whose samples drift
        assert "Sleep mode freed" not in output
        assert figures(tmp_path, "held_out")[STEPS] == 1
    else:
        assert "Sleep mode freed" in output
        check_learnt(tmp_path, output)
    assert saved_answer(tmp_path) == ANSWER


@pytest.mark.parametrize("algo", ["iql", "bc"])
def test_offline_agrees_with_the_cpu_and_resumes(tmp_path, algo):
    from safetensors.torch import load_file

    flags = f"--algo={algo}", "--steps=40", "--log-every=10", "--episodes=1", "--final-episodes=1"
    tried, known = tmp_path / "tried", tmp_path / "known"
    for out, device in (tried, DEVICE), (known, "--device=cpu"):
        run_recipe("offline", out, device, *flags)
        run_recipe("offline", out, "--resume", "--steps=60")
    losses = figures(tried, "policy_loss")
    assert list(losses) == list(range(10, 61, 10))
    assert losses == pytest.approx(figures(known, "policy_loss"), rel=0.05, abs=0.01)

    # An evaluator saves the policy, so these weights were pushed to its CPU.
    got, expected = (load_file(next(out.glob("policy/*.safetensors"))) for out in (tried, known))
    assert max(torch.dist(got[name], weight, 1) / weight.numel() for name, weight in expected.items()) < 0.002
