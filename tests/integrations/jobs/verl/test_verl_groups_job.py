"""verl's GRPO through Shoal's launcher, so that every worker group is Shoal's."""

import json
import re
import subprocess

import pytest
from jobs import notes
from jobs.verl.grpo import ACTOR, Grpo

pytestmark = [pytest.mark.frameworks, pytest.mark.timeout(1500)]

STEPS = 4
LAUNCHER = "shoal.integrations.verl"
WITH_REFERENCE = {f"{ACTOR}.use_kl_loss": True, f"{ACTOR}.kl_loss_coef": 0.1}


def workers_of(job):
    """As `shoal status` shows them: each one's mesh and host, by its pid."""
    command = [*job.on(job.nodes[0]), job.python, "-m", "shoal", "status", "--json"]
    workers = json.loads(subprocess.check_output(command, cwd=job.folder))["workers"]
    return {one["pid"]: (one["mesh"], one["host"]) for one in workers}


def on_rays_groups(folder, settings, **layout):
    with Grpo(folder / "ray", **layout) as job:
        job.train(2 * STEPS, settings)
        return job.wait_for_steps(STEPS).losses, job.trained()[:STEPS]


def test_separate_engines_train_as_on_rays_groups_and_a_death_is_named(tmp_path):
    layout = {"trainer_hosts": 1, "engine_hosts": 1, "ranks": 2}
    with Grpo(tmp_path / "shoal", **layout) as job:
        job.train(2 * STEPS, WITH_REFERENCE, module=LAUNCHER)
        losses, trained = job.wait_for_steps(STEPS).losses, job.trained()[:STEPS]
        pid, host = job.kill("trainer")
        assert job.driver.wait() != 0
        death = rf"WorkerDied: actor\S*\[\d\] on {host} \(pid {pid}\) was killed by SIGSEGV"
        assert re.search(death, job.output), job.output[-20_000:]
        job.check_weights(STEPS - 1)
        workers, [engines_host] = workers_of(job), job.hosts_of("engine").values()
        assert job.hosts_of("trainer").keys() <= workers.keys()
        assert ("checkpointengineworker", engines_host) in workers.values()
        assert engines_host != host
    assert len(set(losses)) == STEPS
    assert (losses, trained) == on_rays_groups(tmp_path, WITH_REFERENCE, **layout)


def test_colocated_engines_take_verls_own_weight_sync_from_shoals_groups(tmp_path, monkeypatch):
    """Each worker finds its server by name, and meets it at a socket that is named after Ray's job."""
    monkeypatch.setenv("SHOAL_TINY_MODEL", "1")
    layout = {"trainer_hosts": 2, "engine_hosts": 0, "on_shoal": False}
    with Grpo(tmp_path / "shoal", **layout) as job:
        job.train(STEPS, WITH_REFERENCE, module=LAUNCHER)
        results = job.wait_for_steps(STEPS).losses, job.trained()
        job.wait()
        job.check_weights(STEPS - 1, engines=2)
        assert workers_of(job) == {
            pid: ("actor_rollout_ref", host) for pid, host in job.hosts_of("trainer").items()
        }
        assert set(job.hosts_of("engine").values()) == {"n1", "n2"}
    assert results == on_rays_groups(tmp_path, WITH_REFERENCE, **layout)


def test_the_previous_release_with_two_separate_replicas(tmp_path, monkeypatch):
    """verl makes one group of both replicas' workers for each update."""
    monkeypatch.setenv("SHOAL_TINY_MODEL", "1")
    with Grpo(tmp_path, 1, 2, layers=["verl-previous", "verl", "vllm"]) as job:
        del job.settings["trainer.v1.sampler.poll_interval"]
        job.train(STEPS, module=LAUNCHER)
        job.wait_for_steps(STEPS)
        job.wait()
        latest = [notes.joined(some[-1:]) for some in notes.read(job.folder, "engine").values()]
        assert sum(weights in job.trained()[STEPS - 2 :] for weights in latest) == 2
        assert sorted(mesh for mesh, _ in workers_of(job).values()) == [
            "actor_rollout",
            "checkpointengineworker",
            "checkpointengineworker-2",
        ]
