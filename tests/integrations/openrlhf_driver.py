"""OpenRLHF's own engine factory, actors and trainer, on Ray and a real vLLM, with two ranks of ZeRO."""

import argparse
import sys
import types

import ray
import torch
import vllm
from vllm_models import LENGTH, PROMPT, llama, save

from shoal.integrations import openrlhf

RANKS = 2
CHECKPOINT, OTHER = 3, 4  # seeds


class Settings(argparse.Namespace):
    """Any setting that is not given is off."""

    def __getattr__(self, name):
        if name.startswith("__"):
            raise AttributeError(name)
        return 0


def make_trainer(policy, engines, stage):
    """In place of init_model_from_pretrained, whose optimiser and attention need a GPU."""
    import deepspeed
    from openrlhf.trainer.ray.ppo_actor import ActorPPOTrainer

    torch.cuda.synchronize = torch.cuda.current_device = lambda: 0
    if not torch.distributed.is_initialized():
        sys.modules["deepspeed.comm.torch"].build_shm_op = lambda: None  # or it compiles C++ for a minute
        deepspeed.init_distributed("gloo")
    model = llama(0).bfloat16()
    if stage == 3:
        config = {"train_micro_batch_size_per_gpu": 1, "zero_optimization": {"stage": 3}}
        deepspeed.zero.Init(module=model, config_dict_or_path=config, dtype=torch.bfloat16)
        assert not model.lm_head.weight.numel()
    advantage = Settings(is_correction_level="off", is_correction_mode="mask", is_correction_gating="ratio")
    args = Settings(
        train=Settings(),
        actor=Settings(eps_clip_low_high=[0.2, 0.2], dual_clip=None, policy_loss_type="ppo"),
        algo=Settings(advantage=advantage),
        ds=Settings(zero_stage=stage, tensor_parallel_size=1),
        vllm=Settings(sync_backend="nccl", enable_prefix_caching=True),
    )
    actor = types.SimpleNamespace(model=types.SimpleNamespace(module=model))
    policy.trainer = ActorPPOTrainer(Settings(args=args), actor, None, None, None, vllm_engines=engines)


def set_weights(policy, seed):
    """In place, as a training step does."""
    import deepspeed

    new = llama(seed).state_dict()
    for name, parameter in policy.trainer.actor.model.module.named_parameters():
        with deepspeed.zero.GatheredParameters([parameter], modifier_rank=0):
            parameter.data.copy_(new[name])


def sample(engine):
    greedy = vllm.SamplingParams(temperature=0, max_tokens=LENGTH, detokenize=False)
    return list(ray.get(engine.generate.remote(PROMPT, greedy)).outputs[0].token_ids)


def main():
    openrlhf.install()
    from openrlhf.cli import train_ppo_ray as script

    ray.init(_node_ip_address=sys.argv[1])
    # The engine computes in bfloat16, so it is compared with itself: with what it said from the checkpoint.
    model = save(llama(CHECKPOINT))
    policies = script.RayActorGroup(1, RANKS, script.PolicyModelActor, num_gpus_per_actor=1)
    (engine,) = engines = script.create_vllm_engines(1, 1, model, 0, False, True, True, 256, None, 0.1)
    from_checkpoint = sample(engine)

    def on_every_rank(function, *args):
        return ray.get([one.__ray_call__.remote(function, *args) for one in policies._actor_handlers])

    for stage in 2, 3:
        on_every_rank(make_trainer, engines, stage)
        for seed in OTHER, CHECKPOINT:
            on_every_rank(set_weights, seed)
            ray.get(policies.async_run_method("broadcast_to_vllm"))
            assert (sample(engine) == from_checkpoint) == (seed == CHECKPOINT)
        print(f"passed: ZeRO-{stage}")


if __name__ == "__main__":
    main()
