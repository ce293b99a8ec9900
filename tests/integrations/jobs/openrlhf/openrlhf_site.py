"""DeepSpeed on the CPU, without the kernels that it would compile, and a repeatable job."""

import witness
from after_import import after_import


@after_import("deepspeed.comm.torch")
def _reduce_over_gloo(module):
    module.build_shm_op = lambda: None


@after_import("deepspeed.runtime.engine")
def _use_torchs_adam(module):
    engine = module.DeepSpeedEngine
    configure, step = engine._configure_basic_optimizer, engine._take_model_step

    def configure_optimizer(self, *args):
        self.optimizer_params()["torch_adam"] = True
        return configure(self, *args)

    def take_step(self, *args, **kwargs):
        import deepspeed

        step(self, *args, **kwargs)
        with deepspeed.zero.GatheredParameters(list(self.module.parameters())):
            witness.record_trainer(self.module.named_parameters())

    engine._configure_basic_optimizer, engine._take_model_step = configure_optimizer, take_step


@after_import("openrlhf.trainer.ppo_trainer")
def _seed_the_prompts_order(module):
    """--train.seed does not reach the process that shuffles them."""
    module.torch.manual_seed(0)
