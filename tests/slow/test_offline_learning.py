"""With the defaults, IQL gets a good Pendulum policy out of mostly bad play, and cloning does not."""

import pytest

from shoal.recipes.offline import Options, train

pytestmark = pytest.mark.slow


@pytest.mark.parametrize(("seed", "learners"), [(0, 1), (1, 1), (2, 2)])
def test_iql_reaches_a_return_of_minus_200(tmp_path, seed, learners):
    result = train(Options(out=tmp_path, seed=seed, learners=learners))
    assert (result.algo, len(result.returns)) == ("iql", 100)
    assert result.mean_return >= -200


@pytest.mark.parametrize("seed", range(3))
def test_behaviour_cloning_stays_far_behind(tmp_path, seed):
    assert train(Options(out=tmp_path, seed=seed, algo="bc")).mean_return < -400
