"""A user's training script. Its arguments: the variant, the workflow, the prompts, and AReaL's own."""

import json
import random
import sys

import datasets
from areal import PPOTrainer
from areal.api.cli_args import GRPOConfig, load_expr_config
from areal.dataset import get_custom_dataset
from areal.infra import LocalScheduler


class PatientTrainer(PPOTrainer):
    def _init_scheduler(self):
        return LocalScheduler(exp_config=self.config, startup_timeout=600)


def make_trainer(variant, config, rows):
    if variant == "local":
        return PatientTrainer(config, rows)
    from shoal.integrations.areal import ShoalPPOTrainer

    return ShoalPPOTrainer(config, rows, shoal_weights=variant == "shoal")


def main(variant, workflow, prompts, *arguments):
    config, _ = load_expr_config(list(arguments), GRPOConfig)
    system = {"role": "system", "content": "Be brief."}
    rows = [{"messages": [system, {"role": "user", "content": text}]} for text in json.loads(prompts)]
    if config.train_dataset.path:
        table = datasets.table.InMemoryTable.from_pylist(rows)  # which dill cannot hash for a fingerprint
        datasets.Dataset(table, fingerprint="prompts").save_to_disk(config.train_dataset.path)
        rows = get_custom_dataset("train", config.train_dataset)
    with make_trainer(variant, config, rows) as trainer:
        random.seed(0)  # AReaL shuffles each batch with the generator from which its schedulers draw ports
        if workflow == "agent":
            trainer.train("areal_workflows.Agent")
        else:
            options = {"reward_fn": "areal_workflows.reward", "tokenizer": config.tokenizer_path}
            options["gconfig"] = config.gconfig
            trainer.train("areal.workflow.rlvr.RLVRWorkflow", workflow_kwargs=options)


if __name__ == "__main__":
    main(*sys.argv[1:])
