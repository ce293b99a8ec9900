"""`shoal grpo` with witnesses, on test hosts if there are any."""

import os
import sys
from unittest import mock

from hosts.plain_engine import PlainEngine

from shoal._cli import main
from shoal.recipes.grpo import _job, _roles

from .episodes import NotingEpisodes
from .witnesses import CheckingBatcher, CountingTrainer, learn_until_told

if __name__ == "__main__":
    _roles.Trainer, _roles.Batcher, _job.learn = CountingTrainer, CheckingBatcher, learn_until_told
    _roles.Episodes = NotingEpisodes
    if "TEST_HOSTS" in os.environ:
        engine = lambda _, registry, __: PlainEngine(registry, with_driver=False)  # noqa: E731
        mock.patch("shoal._engines.choice.start_engine", engine).start()
    sys.exit(main(["grpo", *sys.argv[1:]]))
