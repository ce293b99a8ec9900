"""Makes verl's batches the same in every run, whichever engine answers first, and notes its gathers."""

import itertools
import types
import zlib

from after_import import after_import


@after_import("verl.trainer.ppo.v1.trainer_base")
def _number_prompts(module):
    module.uuid = types.SimpleNamespace(uuid4=map("prompt{}".format, itertools.count()).__next__)


@after_import("verl.experimental.agent_loop.single_turn_agent_loop")
def _seed_requests(module):
    stock = module.SingleTurnAgentLoop.run

    async def run(self, sampling_params, **prompt):
        seed = zlib.crc32(f"{prompt['uid']} {prompt['session_id']}".encode())
        return await stock(self, sampling_params | {"seed": seed}, **prompt)

    module.SingleTurnAgentLoop.run = run


@after_import("verl.trainer.ppo.v1.replay_buffer")
def _sort_batches(module):
    stock = module.ReplayBuffer._materialize_batch

    def materialize(self, partition, prompts, samples):
        return stock(self, partition, prompts, dict(sorted(samples.items())))

    module.ReplayBuffer._materialize_batch = materialize


@after_import("verl.workers.engine.fsdp.transformer_impl")
def _note_gathers(module):
    stock = module.DTensor.full_tensor

    def full_tensor(self, **options):
        if self.ndim == 2 and self.size(0) > 40_000:
            print("gathered the embedding")
        return stock(self, **options)

    module.DTensor.full_tensor = full_tensor


@after_import("verl.workers.engine.fsdp.transformer_impl")
def _seed_adapters(module):
    stock = module.get_peft_model

    def get_peft_model(*args, **kwargs):
        module.torch.manual_seed(0)
        return stock(*args, **kwargs)

    module.get_peft_model = get_peft_model
