import torch
from roll.distributed.executor.worker import Worker
from roll.distributed.scheduler.decorator import Dispatch, register
from roll.distributed.scheduler.protocol import DataProto


class Reward(Worker):
    """It differs between any model's answers, so that every step changes the weights."""

    @register(Dispatch.ONE_TO_ALL)
    def initialize(self, pipeline_config):
        pass

    @register(Dispatch.DP_MP_COMPUTE, clear_cache=False)
    def compute_rewards(self, data):
        answers = data.batch["responses"]
        scores = answers.sum(-1) % 101 / 100
        by_token = torch.zeros(answers.shape)
        return DataProto.from_dict(
            {"token_level_rewards": by_token, "response_level_rewards": scores, "scores": scores.clone()}
        )
