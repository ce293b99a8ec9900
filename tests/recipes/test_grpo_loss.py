"""Advantages and losses against values worked out by hand."""

import dataclasses
import itertools
import math

import numpy as np
import pytest
import torch

from shoal.recipes.grpo import Options
from shoal.recipes.grpo._rollouts import Rollouts
from shoal.recipes.grpo._training.batch import group_advantages, make_batch, overlong_penalties
from shoal.recipes.grpo._training.loss import LogProbs, token_losses
from shoal.recipes.grpo._training.micro_batches import micro_batches
from shoal.recipes.grpo._training.variants import variant_of

GRPO = variant_of(Options())


def rollouts_of(lengths, longest=4, prompt_lengths=None):
    lengths = np.array(lengths)
    tokens = np.zeros((*lengths.shape, longest), np.int64)
    prompts = [[1] * length for length in prompt_lengths or [1] * len(lengths)]
    return Rollouts(prompts, [], tokens, tokens.astype(np.float32), lengths, lengths == longest, [], [])


def log_probs_of(new, **others):
    return dataclasses.replace(LogProbs(new, *[torch.zeros_like(new)] * 3), **others)


def test_advantages_use_each_groups_mean_and_sample_deviation():
    rewards = np.array([[1.0, 0, 0, 0], [0.1, 0.1, 0.1, 0.1], [0, 2, 4, 6]])
    # Means 0.25, 0.1 and 3; sample deviations 0.5, 0 and sqrt(20 / 3) = 2.58199; 1e-4 is added to each.
    expected = [[1.4997, -0.4999, -0.4999, -0.4999], [0, 0, 0, 0], [-1.16185, -0.38728, 0.38728, 1.16185]]
    np.testing.assert_allclose(group_advantages(rewards, scaled=True), expected, rtol=2e-5)


@pytest.mark.filterwarnings("error")
def test_a_failed_reward_is_left_out_and_is_not_a_zero():
    rewards = np.array([[3, math.nan, 1], [math.nan, 5, math.nan], [math.nan] * 3])
    batch = make_batch(
        rollouts_of([[1, 2, 4]] * 3), rewards, Options(algo="dr-grpo", max_new_tokens=4, kl=0.1)
    )
    assert batch.advantages.tolist() == [[1, 0, -1], [0, 0, 0], [0, 0, 0]]
    np.testing.assert_allclose(batch.weights, np.array([[1, 0, 1], [0, 1, 0], [0, 0, 0]]) / (3 * 4))


# One group has rewards 1 and 0, so advantages of A and -A: 0.5 / (sqrt(0.5) + 1e-4). The other has none.
A = 0.707007


@pytest.mark.parametrize(
    ("algo", "expected"),
    [
        ("grpo", (-A * (1.2 + 0.9) / 2 + A * (0.8 + 1.5 + 1.0) / 3) / 4),
        ("dr-grpo", (-0.5 * (1.2 + 0.9) + 0.5 * (0.8 + 1.5 + 1.0)) / (4 * 4)),
        ("dapo", (-A * (1.28 + 0.9) + A * (0.8 + 1.5 + 1.0)) / 5),
        # The geometric means of the ratios, 1.12 and 0.91, are both clipped.
        ("gspo", (-A * 1.0004 + A * 0.9997) / 4),
    ],
)
def test_each_variants_loss(algo, expected):
    options = Options(algo=algo, max_new_tokens=4)
    batch = make_batch(rollouts_of([[2, 3], [4, 1]]), np.array([[1.0, 0], [1, 1]]), options)
    ratios = torch.tensor([[1.4, 0.9, 7, 7], [0.5, 1.5, 1.0, 7], [2, 2, 2, 2], [2, 7, 7, 7]])
    advantages, lengths, weights = (
        torch.from_numpy(column).flatten() for column in (batch.advantages, batch.lengths, batch.weights)
    )
    tokens = token_losses(log_probs_of(ratios.log()), advantages, lengths, variant_of(options), 0)
    assert float(tokens.loss.sum(dim=1) @ weights) == pytest.approx(expected, abs=2e-7)


def gradient_of(options, rewards):
    """Over a step's updates, of a policy whose log-probabilities are linear in three weights."""
    rollouts = rollouts_of([[2, 3, 4], [4, 1, 2]])
    batch = make_batch(rollouts, np.array(rewards), options)
    advantages, lengths, weights = (
        torch.from_numpy(column).flatten() for column in (batch.advantages, batch.lengths, batch.weights)
    )
    features = torch.randn(6, 4, 3, generator=torch.Generator().manual_seed(0))
    policy, total = torch.zeros(3, requires_grad=True), 0
    for _ in range(options.updates):
        losses = token_losses(
            log_probs_of(features @ policy), advantages, lengths, variant_of(options), 0
        ).loss
        [gradient] = torch.autograd.grad(losses.sum(dim=1) @ weights, policy)
        policy, total = policy - gradient, total + gradient
    return total


def test_each_algorithms_defaults_give_a_gradient_in_a_direction_of_its_own():
    algos = "grpo", "dr-grpo", "dapo", "gspo", "cispo"
    gradients = {
        algo: gradient_of(Options(algo=algo, max_new_tokens=4), [[1.0, 0, 0], [0, 3, 1]]) for algo in algos
    }
    gradients = {algo: gradient / gradient.norm() for algo, gradient in gradients.items()}
    for one, other in itertools.combinations(algos, 2):
        assert (gradients[one] - gradients[other]).norm() > 0.02, (one, other)


def test_cispo_caps_a_tokens_weight_and_keeps_its_gradient():
    new = torch.tensor([[0.1, 2.0, 9.0]]).log().requires_grad_()
    tokens = token_losses(
        log_probs_of(new), torch.ones(1), torch.tensor([3]), variant_of(Options(algo="cispo")), 0
    )
    tokens.loss.sum().backward()
    assert new.grad[0].tolist() == pytest.approx([-0.1, -2, -5])


@pytest.mark.parametrize("algo", ["grpo", "gspo", "cispo"])
def test_a_teachers_expected_gradient_is_that_of_the_reverse_kl(algo):
    logits, teacher = torch.tensor([0.3, -1.0, 2.0], requires_grad=True), torch.tensor([0.5, 0.2, 0.3]).log()
    new = logits.log_softmax(0)
    log_probs = LogProbs(new[None], *[new.detach()[None]] * 3, teacher[None])
    variant = variant_of(Options(algo=algo, teacher="large", teacher_weight=2))
    losses = token_losses(log_probs, torch.zeros(1), torch.tensor([3]), variant, 0).loss[0]
    expected, exact = losses @ new.detach().exp(), 2 * new.exp() @ (new - teacher)
    torch.testing.assert_close(
        *(torch.autograd.grad(one, logits, retain_graph=True) for one in (expected, exact))
    )


@pytest.mark.parametrize(("algo", "weights"), [("grpo", [1 / 6, 0, 1 / 3]), ("cispo", [1 / 3, 0, 1 / 3])])
def test_a_masked_completion_counts_in_its_groups_mean_but_not_in_the_loss(algo, weights):
    rollouts, rewards = rollouts_of([[2, 4, 1]]), np.array([[1.0, 0, 1]])
    masked, whole = (
        make_batch(rollouts, rewards, Options(algo=algo, mask_truncated=on)) for on in (True, False)
    )
    assert masked.advantages.tolist() == whole.advantages.tolist()
    assert masked.weights[0].tolist() == pytest.approx(weights)


def test_dapo_penalises_the_last_fifth_of_the_allowed_tokens():
    assert overlong_penalties(np.array([1, 16, 17, 20]), 20).tolist() == [0, 0, -0.25, -1]
    assert overlong_penalties(np.array([1, 2]), 2).tolist() == [0, 0]
    rollouts = rollouts_of([[5, 20, 5], [5, 20, 5]], 20)
    batch = make_batch(rollouts, np.array([[1.0, 1, 0], [1, 1, 1]]), Options(algo="dapo", max_new_tokens=20))
    assert np.sign(batch.advantages).tolist() == [[1, -1, -1], [0, 0, 0]]


@pytest.mark.parametrize(
    ("ratio", "advantage", "loss", "slope"),
    [
        (1.1, 2.0, -2.2, -2.2),
        (1.5, 2.0, -2.4, 0.0),  # clipped: no reward for moving further
        (0.5, 2.0, -1.0, -1.0),  # moved the wrong way, so not clipped
        (0.5, -2.0, 1.6, 0.0),
        (1.5, -2.0, 3.0, 3.0),
    ],
)
def test_one_tokens_loss_and_gradient(ratio, advantage, loss, slope):
    new = torch.tensor([[math.log(ratio)]], requires_grad=True)
    tokens = token_losses(log_probs_of(new), torch.tensor([advantage]), torch.tensor([1]), GRPO, 0)
    tokens.loss.backward()
    assert (tokens.loss.item(), new.grad.item()) == pytest.approx((loss, slope), abs=1e-5)
    assert tokens.clipped.item() == (slope == 0)


def test_stale_samples_are_weighted_by_a_truncated_ratio():
    sampled = -torch.tensor([[0.5, 1.5, 9.0]]).log()
    log_probs = log_probs_of(torch.zeros(1, 3), sampled=sampled)
    tokens = token_losses(log_probs, torch.tensor([1.0]), torch.tensor([3]), GRPO, 0)
    assert tokens.loss[0].tolist() == pytest.approx([-0.5, -1.5, -2.0])


def test_the_kl_term_is_k3():
    log_probs = log_probs_of(torch.zeros(1, 1), reference=torch.tensor([[math.log(2)]]))
    tokens = token_losses(log_probs, torch.zeros(1), torch.tensor([1]), GRPO, 0.1)
    assert tokens.loss.item() == pytest.approx(0.1 * (2 - math.log(2) - 1))


@pytest.mark.parametrize("algo", ["grpo", "gspo"])
def test_padding_counts_for_nothing_whatever_it_holds(algo):
    new = torch.zeros(1, 3, requires_grad=True)
    junk = torch.tensor([[0.0, -1000.0, math.nan]])
    variant = variant_of(Options(algo=algo))
    loss = token_losses(LogProbs(new, junk, -junk, junk), torch.ones(1), torch.tensor([1]), variant, 0.1).loss
    loss.sum().backward()
    assert loss.tolist() == new.grad.tolist() == [[-1, 0, 0]]


@pytest.mark.parametrize("packed", [False, True])
@pytest.mark.parametrize("seed", range(10))
def test_micro_batches_hold_each_useful_completion_once_within_the_budget(seed, packed):
    rng = np.random.default_rng(seed)
    rollouts = rollouts_of(rng.integers(1, 30, (6, 4)), 30, rng.integers(1, 40, 6).tolist())
    batch = make_batch(rollouts, rng.integers(0, 2, (6, 4)).astype(float), Options(max_new_tokens=30))
    budget, seen = rng.integers(20, 300), []
    for part in micro_batches(batch, budget, packed=packed):
        prompts = [len(batch.prompts[row]) for row in set(part.rows)]
        assert part.width == batch.lengths[part.rows, part.copies].max()
        lengths = batch.lengths[part.rows, part.copies]
        widest = max(len(batch.prompts[row]) + length for row, length in zip(part.rows, lengths, strict=True))
        assert (
            len(lengths) == 1 or (sum(prompts) + sum(lengths) if packed else len(lengths) * widest) <= budget
        )
        seen += zip(part.rows, part.copies, strict=True)
    assert sorted(seen) == list(zip(*batch.advantages.nonzero(), strict=True))
    assert len(list(micro_batches(batch, 10**6, packed=packed))) == 1
