import sys
from types import SimpleNamespace
from unittest.mock import MagicMock

from cases import Witness

# The launcher imports these, which need CUDA's packages and have no part in dispatch.
for name in ("openrlhf.models", "openrlhf.utils.deepspeed", "openrlhf.trainer.ray.vllm_engine"):
    sys.modules[name] = MagicMock()

from openrlhf.trainer.ray import launcher  # noqa: E402


class Worker(launcher.BaseModelActor, Witness):
    strategy = SimpleNamespace(is_rank_0=lambda: False)  # for a progress bar

    def execute_batch(self, *args):
        self.calls.append([])
        return super().execute_batch(*args)

    def item(self, row):
        self.calls[-1].append(row)
        return self.mark + row
