"""Samplers and trainers against plain transformers, run on one unpadded sequence at a time."""

import dataclasses
import itertools
import statistics

import numpy as np
import pytest
import torch
import transformers

import shoal
from shoal.recipes.grpo import Options
from shoal.recipes.grpo.policy import micro_batches
from shoal.recipes.grpo.prompt_file import Problem
from shoal.recipes.grpo.sampler import Sampler
from shoal.recipes.grpo.trainer import Trainer

OPTIONS = Options(group=4, max_new_tokens=6, temperature=0.8, lr=1e-3)
PROBLEMS = [Problem(prompt, "2") for prompt in ("say", "please please say now", "say 1", "now say 0")]
REWARDS = [[1, 0, 0, 0], [0, 1, 1, 0], [1, 1, 1, 1], [0, 1, 1, 1]]


@pytest.fixture(scope="module")
def sampler(tiny_model):
    return Sampler(tiny_model, OPTIONS)


def plain_log_probs(model, rollouts, row, copy):
    prompt = rollouts.prompts[row]
    completion = rollouts.tokens[row, copy, : rollouts.lengths[row, copy]].tolist()
    logits = model(torch.tensor([prompt + completion])).logits[0, len(prompt) - 1 : -1]
    return (logits / OPTIONS.temperature).log_softmax(dim=1)[range(len(completion)), completion]


def plain_gradient(model, rollouts):
    """On fresh samples, GRPO's gradient is that of -advantage * mean log-probability."""
    losses = []
    for row, rewards in enumerate(rollouts.rewards.tolist()):
        for copy, reward in enumerate(rewards):
            advantage = (reward - statistics.mean(rewards)) / (statistics.stdev(rewards) + 1e-4)
            losses.append(-advantage * plain_log_probs(model, rollouts, row, copy).mean())
    pieces = torch.autograd.grad(torch.stack(losses).mean(), list(model.parameters()))
    return torch.cat([piece.flatten() for piece in pieces])


def test_samples_stop_at_the_end_token_and_carry_their_log_probs(sampler):
    rollouts = sampler.sample(PROBLEMS, step=1)
    assert rollouts.lengths.min() < rollouts.lengths.max() == OPTIONS.max_new_tokens
    for row, copy in itertools.product(range(len(PROBLEMS)), range(OPTIONS.group)):
        length = rollouts.lengths[row, copy]
        *body, last = rollouts.tokens[row, copy, :length]
        assert 0 not in body
        assert last == 0 or length == OPTIONS.max_new_tokens
        expected = plain_log_probs(sampler.model, rollouts, row, copy).detach()
        np.testing.assert_allclose(rollouts.log_probs[row, copy, :length], expected.numpy(), atol=1e-5)


def test_samples_follow_the_models_distribution(tiny_model):
    sampler = Sampler(tiny_model, dataclasses.replace(OPTIONS, group=4000, max_new_tokens=1))
    rollouts = sampler.sample(PROBLEMS[:1], step=1)
    _, first, counts = np.unique(rollouts.tokens, return_index=True, return_counts=True)
    np.testing.assert_allclose(counts / 4000, np.exp(rollouts.log_probs.flat[first]), atol=0.03)


def test_samples_depend_on_the_step_but_not_on_the_rest_of_the_batch(sampler):
    texts = sampler.sample(PROBLEMS, step=1).texts
    assert sampler.sample(PROBLEMS[2:], step=1).texts == texts[2:]
    assert sampler.sample(PROBLEMS, step=2).texts != texts
    assert sampler.sample([], step=1).tokens.shape == (0, OPTIONS.group, OPTIONS.max_new_tokens)


def test_answers_equal_transformers_greedy_search(sampler):
    rollouts = sampler.answer(PROBLEMS)
    for prompt, [text] in zip(rollouts.prompts, rollouts.texts, strict=True):
        tokens = sampler.model.generate(torch.tensor([prompt]), max_new_tokens=6, do_sample=False)
        assert text == sampler.tokenizer.decode(tokens[0, len(prompt) :], skip_special_tokens=True)


def test_micro_batches_keep_every_row_within_the_padded_budget():
    assert list(micro_batches(range(6), [2, 2, 5, 1, 20, 1], budget=10)) == [[0, 1], [2, 3], [4], [5]]


def test_two_trainers_make_the_same_update_as_one(tiny_model, sampler):
    class Inspected(Trainer):
        def state(self):
            return self.gradient, torch.cat([weight.flatten() for weight in self.weights().values()])

    def scored(count):
        rollouts = sampler.sample(PROBLEMS[:count], step=1)
        return dataclasses.replace(rollouts, rewards=np.array(REWARDS[:count], dtype=np.float32))

    def step(mesh, batch):
        stats = mesh.all(Inspected.step)(shoal.rows(batch)).result()
        return list(zip(stats, mesh.all(Inspected.state)().result(), strict=True))

    with shoal.start() as cluster:
        one = cluster.spawn(Inspected, 1, name="one")(tiny_model, OPTIONS)
        two = cluster.spawn(Inspected, 2, name="two")(tiny_model, OPTIONS)
        # Even shares; uneven ones, with no advantage on the second rank; no rows on the second rank.
        steps = [step(one, batch) + step(two, batch) for batch in map(scored, (4, 3, 1))]

    for (expected_stats, expected_state), *ranks in steps:
        for stats, state in ranks:
            assert dataclasses.astuple(stats) == pytest.approx(dataclasses.astuple(expected_stats), rel=1e-4)
            torch.testing.assert_close(state, expected_state, atol=1e-5, rtol=0)

    stats, (gradient, _) = steps[0][0]
    expected = plain_gradient(transformers.AutoModelForCausalLM.from_pretrained(tiny_model), scored(4))
    assert stats.reward == 10 / 16
    assert stats.gradient_norm == pytest.approx(expected.norm().item(), rel=1e-4)
    torch.testing.assert_close(gradient, expected / max(1, expected.norm()), atol=1e-5, rtol=0)
