"""Advantages and losses against values worked out by hand."""

import dataclasses
import itertools
import math
import subprocess
import sys

import numpy as np
import pytest
import torch
from recipes.made_up_episodes import episode_of, trace_of

from shoal.recipes.grpo import Options
from shoal.recipes.grpo._training.batch import group_advantages, make_batch, overlong_penalties
from shoal.recipes.grpo._training.loss import LogProbs, token_losses
from shoal.recipes.grpo._training.micro_batches import micro_batches
from shoal.recipes.grpo._training.variants import variant_of
from shoal.rollouts import Episode

GRPO = variant_of(Options())


def groups_of(lengths, longest=4):
    return [
        [episode_of([1], [0] * length, ending="length" if length == longest else "stop") for length in group]
        for group in lengths
    ]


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
    batch = make_batch(groups_of([[1, 2, 4]] * 3), rewards, Options(algo="dr-grpo", max_new_tokens=4, kl=0.1))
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
    batch = make_batch(groups_of([[2, 3], [4, 1]]), np.array([[1.0, 0], [1, 1]]), options)
    ratios = torch.tensor([[1.4, 0.9, 7, 7], [0.5, 1.5, 1.0, 7], [2, 2, 2, 2], [2, 7, 7, 7]])
    advantages, lengths, weights = (
        torch.from_numpy(column).flatten() for column in (batch.advantages, batch.lengths, batch.weights)
    )
    tokens = token_losses(log_probs_of(ratios.log()), advantages, lengths, variant_of(options), 0)
    assert float(tokens.loss.sum(dim=1) @ weights) == pytest.approx(expected, abs=2e-7)


def gradient_of(options, rewards):
    """Over a step's updates, of a policy whose log-probabilities are linear in three weights."""
    groups = groups_of([[2, 3, 4], [4, 1, 2]])
    batch = make_batch(groups, np.array(rewards), options)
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
    groups, rewards = groups_of([[2, 4, 1]]), np.array([[1.0, 0, 1]])
    masked, whole = (
        make_batch(groups, rewards, Options(algo=algo, mask_truncated=on)) for on in (True, False)
    )
    assert masked.advantages.tolist() == whole.advantages.tolist()
    assert masked.weights[0].tolist() == pytest.approx(weights)


def test_dapo_penalises_the_last_fifth_of_the_allowed_tokens():
    assert overlong_penalties(np.array([1, 16, 17, 20]), 20).tolist() == [0, 0, -0.25, -1]
    assert overlong_penalties(np.array([1, 2]), 2).tolist() == [0, 0]
    groups = groups_of([[5, 20, 5], [5, 20, 5]], 20)
    batch = make_batch(groups, np.array([[1.0, 1, 0], [1, 1, 1]]), Options(algo="dapo", max_new_tokens=20))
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


@pytest.mark.parametrize("whole_episodes", [False, True])
@pytest.mark.parametrize("packed", [False, True])
@pytest.mark.parametrize("seed", range(5))
def test_micro_batches_hold_each_useful_trace_once_within_the_budget(seed, packed, whole_episodes):
    rng = np.random.default_rng(seed)

    def episode(prompt):
        lengths = rng.integers(1, 30, rng.integers(1, 4))
        return Episode([trace_of([1] * prompt, [0] * length) for length in lengths])

    groups = [[episode(prompt) for _ in range(4)] for prompt in rng.integers(1, 40, 6)]
    batch = make_batch(groups, rng.integers(0, 2, (6, 4)).astype(float), Options(max_new_tokens=90))
    budget, seen = rng.integers(20, 300), []
    for part in micro_batches(batch, budget, packed=packed, whole_episodes=whole_episodes):
        own = part.groups(batch)
        widths = [len(prefix) + len(tail.tokens) for prefix, tails in own for tail in tails]
        once = sum(len(prefix) + sum(len(tail.tokens) for tail in tails) for prefix, tails in own)
        assert len(part.sequences) == 1 or (once if packed else len(widths) * max(widths)) <= budget
        if whole_episodes:
            assert part.lengths.tolist() == part.take(batch.lengths, "cpu").tolist()
        seen += [
            (row, one.copy) for row, tails in zip(part.rows, part.sequences, strict=True) for one in tails
        ]
    useful = np.argwhere(batch.advantages)
    assert sorted(seen) == [(row, copy) for row, copy in useful for _ in groups[row][copy].traces]
    assert len(list(micro_batches(batch, 10**6, packed=packed, whole_episodes=whole_episodes))) == 1


@pytest.mark.parametrize(
    ("algo", "weights"), [("grpo", [1 / 6, 1 / 10]), ("dapo", [1 / 8] * 2), ("dr-grpo", [1 / 200] * 2)]
)
def test_lengths_count_the_sampled_tokens_of_all_traces(algo, weights):
    with_tool = episode_of([1], [2, 0], [5] * 30, [0])
    rewritten = Episode([trace_of([1], [2, 0]), trace_of([1, 4, 4], [3, 3, 0])])
    batch = make_batch([[with_tool, rewritten]], np.array([[1.0, 0]]), Options(algo=algo, max_new_tokens=100))
    assert batch.lengths.tolist() == [[3, 5]]
    assert batch.weights[0].tolist() == pytest.approx(weights)
    assert batch.cost.tolist() == [1 + 33 + 2 + 5]


@pytest.mark.parametrize(
    ("prompts", "prefix"),
    [
        ([[1, 2], [1, 2], [1, 2]], [1, 2]),  # though they all go on to sample a 7
        ([[1, 2, 3], [1, 5, 3], [1, 2, 3, 4]], [1]),
        ([[1, 2, 7], [1, 2], [1, 2, 7]], [1, 2]),
        ([[1, 2], [2, 2], [1, 2]], []),
    ],
)
def test_a_groups_prefix_is_what_all_its_traces_were_given(prompts, prefix):
    batch = make_batch([[episode_of(one, [7, 0]) for one in prompts]], np.array([[1.0, 0, 0]]), Options())
    assert batch.prefixes[0].tolist() == prefix
    assert [prefix + tail.tokens.tolist() for tail in batch.tails[0]] == [[*one, 7, 0] for one in prompts]


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("algo", ["grpo", "dapo"])
def test_an_episode_with_no_turn_is_left_out_whatever_its_reward(algo):
    played, failed = episode_of([1], [0]), Episode(ending="error")
    groups = [[played, failed, played], [played, played, failed], [failed] * 3]
    rewards = np.array([[1, math.nan, 0], [1, 1, 0], [1, 0, math.nan]])
    batch = make_batch(groups, rewards, Options(algo=algo, max_new_tokens=9))
    assert np.sign(batch.advantages).tolist() == [[1, 0, -1], [0, 0, 0], [0, 0, 0]]
    assert batch.cost.tolist() == [3, 0, 0]


def test_only_episodes_that_ran_out_of_tokens_are_masked_as_truncated():
    group = [episode_of([1], [0], ending=one) for one in ("stop", "length", "overflow", "turns", "timeout")]
    batch = make_batch([group], np.array([[1.0, 0, 0, 0, 0]]), Options(mask_truncated=True))
    assert [tail.copy for tail in batch.tails[0]] == [0, 3, 4]


def test_dapos_penalty_counts_tool_output_as_max_new_tokens_does():
    short = episode_of([1] * 30, [2, 0], [5], [0])
    others = [
        Episode([trace_of([1], [2] * 8), trace_of([1] * 30, [2] * 8)]),  # no first prompt counts
        episode_of([1], [2, 0], [5] * 14, [0]),
        episode_of([1], [2, 0], ending="overflow"),
    ]
    rewards = np.array([[1.0, 1, 1, 1, 0]])
    [advantages] = make_batch(
        [[short, *others, short]], rewards, Options(algo="dapo", max_new_tokens=20)
    ).advantages
    scale = advantages[0] - advantages[-1]
    assert ((advantages[1:4] - advantages[0]) / scale).tolist() == pytest.approx([0, -0.25, -1])


def test_the_batcher_needs_no_torch():
    program = "import sys, shoal.recipes.grpo._training.batch; sys.exit('torch' in sys.modules)"
    subprocess.run([sys.executable, "-c", program], check=True)
