"""verl's GRPO, by its own entry point, on test hosts."""

import json
import re
from pathlib import Path

from jobs.whole_job import PROMPTS, Figures, Job

SITE = Path(__file__).with_name("site")
ROLLOUT, ACTOR = "actor_rollout_ref.rollout", "actor_rollout_ref.actor"
SETTINGS = {
    "algorithm.adv_estimator": "grpo",
    "data.train_batch_size": 2,
    "data.max_prompt_length": 64,
    "data.max_response_length": 8,
    "data.shuffle": False,
    "reward.custom_reward_function.path": SITE / "verl_reward.py",
    f"{ACTOR}.strategy": "fsdp2",
    f"{ACTOR}.use_dynamic_bsz": True,
    f"{ACTOR}.ppo_mini_batch_size": 2,
    f"{ACTOR}.optim.lr": 1e-4,  # so that a step shows in bfloat16
    f"{ACTOR}.entropy_coeff": 0.01,  # or an on-policy step's loss is 0, whatever the weights
    f"{ROLLOUT}.name": "vllm",
    f"{ROLLOUT}.n": 4,
    f"{ROLLOUT}.tensor_model_parallel_size": 1,
    f"{ROLLOUT}.max_model_len": 128,
    f"{ROLLOUT}.max_num_batched_tokens": 128,
    f"{ROLLOUT}.max_num_seqs": 8,
    f"{ROLLOUT}.checkpoint_engine.update_weights_bucket_megabytes": 128,  # the embedding fits
    "trainer.logger": "[console]",
    "trainer.val_before_train": False,
    "trainer.resume_mode": "disable",
    "trainer.v1.sampler.poll_interval": 0.2,
    # No GPU kernels
    "actor_rollout_ref.model.use_remove_padding": False,
    "actor_rollout_ref.model.use_fused_kernels": False,
    f"{ACTOR}.fsdp_config.use_torch_compile": False,
    f"{ROLLOUT}.enforce_eager": True,
    # The least work, memory and processes
    "actor_rollout_ref.model.enable_gradient_checkpointing": False,
    "data.dataloader_num_workers": 0,
    "reward.num_workers": 1,
    f"{ROLLOUT}.agent.num_workers": 1,
    f"+{ROLLOUT}.engine_kwargs.vllm.distributed_executor_backend": "uni",
    f"+{ROLLOUT}.engine_kwargs.vllm.num_gpu_blocks_override": 16,
    "transfer_queue.backend.SimpleStorage.num_data_storage_units": 1,
    "transfer_queue.backend.SimpleStorage.total_storage_size": 1000,
}
SEPARATE = {
    "trainer.v1.trainer_mode": "separate_async",
    "trainer.v1.separate_async.parameter_sync_step": 1,
    "trainer.v1.separate_async.num_warmup_batches": 0,  # on policy, so that runs can be compared
    f"{ROLLOUT}.n_gpus_per_node": 1,
}


class Grpo(Job):
    """Each engine has one worker. Without `engine_hosts`, there is one beside each trainer rank.

    Args:
        ranks: The trainer's, on each of its hosts.
        on_shoal: Whether the weights are. If not, they take verl's own way, with gloo for NCCL.
    """

    def __init__(
        self,
        folder,
        trainer_hosts,
        engine_hosts,
        *,
        ranks=1,
        on_shoal=True,
        layers=("verl", "vllm-newest"),
        site=(),
        paths=(),
        **options,
    ):
        site = ["verl_on_cpu", "verl_repeatable", *([] if on_shoal else ["verl_stock"]), *site]
        hosts = trainer_hosts + engine_hosts
        super().__init__(folder, layers, ["verl"], hosts=hosts, site=site, paths=[SITE, *paths], **options)
        self.gpus = [ranks] * trainer_hosts + [1] * engine_hosts
        stock = "gloo" if engine_hosts else "naive"  # cpu_for_cuda renames verl's engine "nccl"
        self.settings = SETTINGS | {
            "actor_rollout_ref.model.path": self.model,
            "data.train_files": self._prompts(),
            "data.val_files": self._prompts(),
            "trainer.nnodes": trainer_hosts,
            "trainer.n_gpus_per_node": ranks,
            f"{ROLLOUT}.checkpoint_engine.backend": "shoal" if on_shoal else stock,
        }
        if engine_hosts:
            self.settings |= SEPARATE | {f"{ROLLOUT}.nnodes": engine_hosts}

    def train(self, steps, settings=(), *, module="verl.trainer.main_ppo", **options):
        """Starts Ray and the job, and returns at once."""
        self.start_ray(self.gpus)
        settings = self.settings | {"trainer.total_training_steps": steps} | dict(settings)
        self.launch("-m", module, *(f"{key}={value}" for key, value in settings.items()), **options)

    def logged(self, metric):
        """At each step so far."""
        found = re.findall(rf"step:(\d+) .*?- {metric}:(?:np\.float\d+\()?([-+.e\d]+)", self.output)
        return [float(value) for value in dict(found).values()]

    def wait_for_steps(self, steps):
        """verl would replace failing prompts for ever."""
        found = self.wait_for(rf"step:{steps} - .*\n|Error in _run_prompt")
        assert found[0].startswith("step"), self.output[-20_000:]
        return Figures(self.logged("actor/loss")[:steps], self.logged("timing_s/update_weights")[:steps])

    def _prompts(self):
        rows = [
            {
                "prompt": [{"role": "user", "content": text}],
                "data_source": "things",
                "reward_model": {"ground_truth": ""},
                "extra_info": {"index": index},
            }
            for index, text in enumerate(PROMPTS)
        ]
        (path := self.folder / "prompts.jsonl").write_text("".join(f"{json.dumps(row)}\n" for row in rows))
        return path


def run(folder, *, steps, trainers, engines, stock, megabits):
    """With a host for each trainer and engine. Its sync times are verl's own `timing_s/update_weights`."""
    with Grpo(folder, trainers, engines, on_shoal=not stock, megabits=megabits) as job:
        job.train(steps)
        figures = job.wait_for_steps(steps)
        job.wait()
        return figures
