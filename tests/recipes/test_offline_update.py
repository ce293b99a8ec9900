"""The losses and the update, against values worked out by hand and against a plain rendering of the paper."""

import copy
import math

import pytest
import torch
from torch.distributions import Categorical, Normal

from shoal.recipes.offline import Options, _perceptron
from shoal.recipes.offline._algorithms import BC, IQL, Batch
from shoal.recipes.offline._learner import Learner
from shoal.recipes.offline._losses import policy_loss, q_loss, value_loss
from shoal.recipes.offline._networks import policy_network
from shoal.recipes.offline._spaces import Spaces

CONTINUOUS = Spaces(3, [], False, [2], [-1, -1], [1, 1])
DISCRETE = Spaces(3, [], True, [], [0], [3])
# Large rates and a short schedule, so that a wrong order of steps, or a wrong rate, shows.
OPTIONS = Options(width=8, steps=4, lr=0.02, target_rate=0.3, expectile=0.8, beta=2.0, discount=0.9, batch=7)

both_spaces = pytest.mark.parametrize("spaces", [CONTINUOUS, DISCRETE], ids=["continuous", "discrete"])


def random_batch(spaces, rows=16):
    torch.manual_seed(1)
    actions = torch.randint(4, (rows,)) if spaces.discrete else torch.rand(rows, 2) * 2 - 1
    observations, next_observations = torch.randn(2, rows, 3)
    return Batch(observations, actions, torch.randn(rows), next_observations, torch.arange(rows) % 3 == 0)


def test_the_value_loss_weighs_gains_by_the_expectile():
    loss = value_loss(torch.tensor([2.0, -1.0, -3.0, 0.0]), expectile=0.7)
    assert loss.item() == pytest.approx((0.7 * 4 + 0.3 * 1 + 0.3 * 9 + 0) / 4)


def test_the_q_loss_bootstraps_unless_the_state_is_terminal():
    q, rewards = torch.tensor([[1.0, 2.0], [3.0, 5.0]]), torch.tensor([0.5, 1.0])
    loss = q_loss(q, rewards, torch.tensor([False, True]), torch.tensor([10.0, 10.0]), discount=0.9)
    # The targets are 0.5 + 9 and 1.
    assert loss.item() == pytest.approx((8.5**2 + 2**2) / 2 + (7.5**2 + 4**2) / 2)


def test_the_policy_loss_caps_its_weights_at_100():
    loss = policy_loss(torch.tensor([-1.0, -2.0, -0.5]), torch.tensor([0.5, -1.0, 1000.0]), beta=3.0)
    assert loss.item() == pytest.approx((math.exp(1.5) + 2 * math.exp(-3) + 100 * 0.5) / 3)


def test_the_gaussian_has_tanh_on_its_mean_alone_and_a_bounded_spread():
    policy = policy_network(CONTINUOUS, [4])
    with torch.no_grad():
        policy.layers[-1].weight.zero_()
        policy.layers[-1].bias.copy_(torch.tensor([math.atanh(0.5), 0]))
        policy.log_std.copy_(torch.tensor([math.log(0.25), 9]))
    log_prob = policy.log_prob(torch.ones(1, 3), torch.tensor([[1.0, 0.0]]))
    # Two deviations out on the first axis. On the second, at the mean, with the log deviation held at 2.
    assert log_prob.item() == pytest.approx(-2 - math.log(0.25) - 2 - math.log(2 * math.pi))


def log_probs(policy, spaces, batch):
    outputs = policy.layers(batch.observations)
    if spaces.discrete:
        return Categorical(logits=outputs).log_prob(batch.actions)
    return Normal(outputs.tanh(), policy.log_std.exp()).log_prob(batch.actions).sum(1)


def q_of(network, spaces, batch):
    if spaces.discrete:
        return network(batch.observations)[range(len(batch.actions)), batch.actions]
    return network(torch.hstack([batch.observations, batch.actions]))[:, 0]


def descend(optimizer, loss):
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    return loss.item()


def assert_same_weights(ours, theirs):
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict(), rtol=0, atol=2e-5)


@both_spaces
def test_iql_follows_the_paper_step_by_step(spaces):
    batch = random_batch(spaces)
    iql = IQL(spaces, OPTIONS, torch.device("cpu"), share=1.0)
    policy, qs, v = copy.deepcopy((iql.policy, iql.q.twins, iql.value.layers))
    targets = copy.deepcopy(qs)
    for_policy, for_qs, for_v = (torch.optim.Adam(net.parameters(), 0.02) for net in (policy, qs, v))
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(for_policy, 4)

    for step in range(1, 5):
        target = torch.minimum(*(q_of(net, spaces, batch) for net in targets)).detach()
        u = target - v(batch.observations)[:, 0]
        expected = {"value_loss": descend(for_v, ((0.8 - (u < 0).float()).abs() * u**2).mean())}
        u = (target - v(batch.observations)[:, 0]).detach()
        weights = torch.minimum((2 * u).exp(), torch.tensor(100))
        expected["policy_loss"] = descend(for_policy, -(weights * log_probs(policy, spaces, batch)).mean())
        y = batch.rewards + 0.9 * (1 - batch.terminals.float()) * v(batch.next_observations)[:, 0].detach()
        expected["q_loss"] = descend(for_qs, sum(((y - q_of(net, spaces, batch)) ** 2).mean() for net in qs))
        schedule.step()
        for slow, fast in zip(targets.parameters(), qs.parameters(), strict=True):
            slow.data = 0.7 * slow.data + 0.3 * fast.data

        figures = iql.update(batch, step)
        assert {name: figures[name].item() for name in expected} == pytest.approx(expected, rel=1e-4)

    for pair in (iql.policy, policy), (iql.q.twins, qs), (iql.value.layers, v), (iql.target_q.twins, targets):
        assert_same_weights(*pair)


@both_spaces
def test_behaviour_cloning_maximises_the_likelihood(spaces):
    batch = random_batch(spaces)
    bc = BC(spaces, OPTIONS, torch.device("cpu"), share=1.0)
    policy = copy.deepcopy(bc.policy)
    optimizer = torch.optim.Adam(policy.parameters(), 0.02)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 4)
    for step in range(1, 5):
        expected = descend(optimizer, -log_probs(policy, spaces, batch).mean())
        schedule.step()
        assert bc.update(batch, step)["policy_loss"].item() == pytest.approx(expected, rel=1e-4)
    assert_same_weights(bc.policy, policy)


def test_two_learners_make_the_same_updates_as_one(cluster):
    """The batch of 7 does not divide evenly. Adam's averages are compared too, as its steps hide a scale."""
    transitions = {name: rows.numpy() for name, rows in random_batch(CONTINUOUS)._asdict().items()}
    one, two = (cluster.spawn(Learner, size)(transitions, CONTINUOUS, OPTIONS) for size in (1, 2))
    _, before = one.one(Learner.state)().result()

    one.all(Learner.train)(1, ends_period=False)  # the figures do not depend on how a period is cut
    [alone], together = (mesh.all(Learner.train)(3).result() for mesh in (one, two))
    [(_, expected)], [(_, first), (_, second)] = (mesh.all(Learner.state)().result() for mesh in (one, two))

    assert all(not torch.allclose(before[name], expected[name]) for name in expected)
    torch.testing.assert_close(first, second, rtol=0, atol=0)
    torch.testing.assert_close(first, expected, rtol=1e-4, atol=1e-6)
    for figures in alone, *together:
        del figures["updates_per_second"]
    assert together == [pytest.approx(alone, rel=1e-4)] * 2


def test_wide_layers_give_the_same_values_and_gradients_as_torchs_own(monkeypatch):
    """They go through oneDNN on some CPUs. No two sizes are alike, so that a transposition shows."""
    monkeypatch.setattr(_perceptron, "_USE_ONEDNN", torch.backends.mkldnn.is_available())
    torch.manual_seed(0)
    network, rows = _perceptron.Perceptron(100, [160, 192], 3), torch.randn(200, 100)
    for parameter in network.parameters():
        torch.nn.init.normal_(parameter, std=0.1)  # biases start at 0
    ours, theirs = (
        (outputs, *torch.autograd.grad(outputs.square().mean(), list(network.parameters())))
        for outputs in (network(rows), torch.nn.Sequential(*network)(rows))
    )
    torch.testing.assert_close(ours, theirs)
