import math

import pytest
import torch

from shoal.recipes.grpo.loss import completion_losses, group_advantages


def test_advantages_use_each_groups_mean_and_sample_deviation():
    rewards = torch.tensor([[1.0, 0, 0, 0], [1, 1, 1, 1], [0, 2, 4, 6]])
    # Means 0.25, 1 and 3; sample deviations 0.5, 0 and sqrt(20 / 3) = 2.58199; 1e-4 is added to each.
    expected = [[1.4997, -0.4999, -0.4999, -0.4999], [0, 0, 0, 0], [-1.16185, -0.38728, 0.38728, 1.16185]]
    torch.testing.assert_close(group_advantages(rewards), torch.tensor(expected), atol=1e-5, rtol=0)


@pytest.mark.filterwarnings("error")
def test_no_rows_have_no_advantages():
    assert group_advantages(torch.zeros(0, 8)).shape == (0, 8)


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
    old = torch.tensor([[-3.0]])
    new = (old + math.log(ratio)).requires_grad_()
    result = completion_losses(new, old, torch.tensor([advantage]), torch.tensor([1]))
    result.backward()
    assert (result.item(), new.grad.item()) == pytest.approx((loss, slope), abs=1e-5)


def test_a_completion_is_averaged_over_its_own_tokens_whatever_the_padding_holds():
    new = torch.tensor([[1.1, 1.5, 0.4], [0.9, 1.0, 1.0]]).log().requires_grad_()
    old = torch.tensor([[0.0, 0.0, 0.0], [0.0, -1000.0, math.nan]])
    losses = completion_losses(new, old, torch.tensor([1.0, -1.0]), torch.tensor([3, 1]))
    losses.sum().backward()
    assert losses.tolist() == pytest.approx([-(1.1 + 1.2 + 0.4) / 3, 0.9])
    assert new.grad[1].tolist() == pytest.approx([0.9, 0, 0])
