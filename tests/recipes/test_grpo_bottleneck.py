"""In one run of the recipe each role in turn is made slow, and the dashboard names it."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
from recipes.doors import arguments
from recipes.interactions import USERS_CODE
from scripting import script_of

SLOWED = USERS_CODE / "slowed.py"
ROLES = ["samplers", "trainers", "rewards", "tools"]
STEPS = 13  # for each: the ten that a verdict goes by, and those that were under way


def slowed_command():
    import time

    from shoal import _cli
    from shoal._apps.dashboard.query import Query
    from shoal._apps.dashboard.viewer import Viewer
    from shoal._observe.records.runs import find_run
    from shoal.recipes import grpo
    from shoal.recipes.grpo import _roles
    from shoal.recipes.grpo._sampling import sampler_mesh

    class Trainer(_roles.Trainer):
        def step(self, batch):
            time.sleep(0.5 * Path("slow/trainers").exists())
            return super().step(batch)

    class Sampler(sampler_mesh.TransformersSampler):
        def _add(self, requests, cohort):
            time.sleep(0.02 * len(requests) * Path("slow/samplers").exists())
            super()._add(requests, cohort)

    def look(step, figures):
        if "reward" in figures and step % STEPS == 0:
            overview = Viewer(find_run("out")).answer(Query(look=True))["overview"]
            print("found", json.dumps(overview["learning"]["bottleneck"]))
            next(Path("slow").iterdir()).rename(Path("slow", [*ROLES, "none"][step // STEPS]))

    Path("slow").mkdir()
    Path("slow", ROLES[0]).touch()
    _roles.Trainer, sampler_mesh.TransformersSampler, train = Trainer, Sampler, grpo.train
    grpo.train = lambda options: train(options, look)
    sys.exit(_cli.main(sys.argv[1:]))


@pytest.mark.slow
@pytest.mark.timeout(400)
@pytest.mark.parametrize("staleness", [0, 2])
def test_each_role_in_turn(tmp_path, runs, staleness):
    flags = [f"--tools={SLOWED}:open_door", f"--reward={SLOWED}:nothing", "--max-turns=2"]
    flags += [f"--steps={STEPS * len(ROLES)}", f"--staleness={staleness}", "--prompts=3", "--group=6"]
    (tmp_path / "main.py").write_text(script_of(slowed_command))
    command = [sys.executable, "main.py", *arguments(tmp_path, *flags)]
    output = subprocess.check_output(command, cwd=tmp_path, text=True)
    print(output)
    found = [json.loads(line[6:]) for line in output.splitlines() if line.startswith("found ")]
    assert [(one["role"], one["pool"]) for one in found] == list(
        zip(ROLES, ["sampler", None, "reward", "tool"], strict=True)
    )
    assert "The tools are the bottleneck" in output.partition("Where the")[2]
    assert "See --tool-workers." in output
    assert "Saved the model in" in next(runs.glob("*/driver.log")).read_text()
