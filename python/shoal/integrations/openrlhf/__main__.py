"""Runs openrlhf.cli.train_ppo_ray, with its own arguments."""

import runpy

from . import install

if __name__ == "__main__":
    install()
    runpy.run_module("openrlhf.cli.train_ppo_ray", run_name="__main__", alter_sys=True)
