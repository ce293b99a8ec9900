"""Runs whose hosts are pods, on a real control plane."""

import base64
import json
import os
import re
import socket
import time
from pathlib import Path

import pytest
from prelude import Actor, cluster, error_of, forever, raised, spawn, touch, wait_for
from recipes.conftest import lines_of, save_tiny_model, write_rows
from slurm_cluster import until

import shoal
from shoal._util import timeouts

pytestmark = [pytest.mark.slow, pytest.mark.timeout(150, func_only=True)]

WHOLE_NODE = "--gpus-per-node=2"


def pod_name():
    return os.environ["SHOAL_POD_NAME"]


def test_a_mesh_spans_the_pods_with_what_each_was_given(kubernetes, job, tmp_path):
    def program():
        def look():
            names = "CUDA_VISIBLE_DEVICES", "OMP_NUM_THREADS"
            return [pod_name(), socket.gethostname(), *map(os.environ.get, names), open("/run/key/a").read()]

        print(json.dumps(spawn(3, gpus=2).all(Actor.run)(look).result()))
        wait_for("go")

    kubernetes.kubectl("create", "secret", "generic", "users", "--from-literal=a=mounted")
    volume = {"volumes": [{"name": "key", "secret": {"secretName": "users"}}]}
    mount = {"volumeMounts": [{"name": "key", "mountPath": "/run/key"}]}
    mount["resources"] = {"requests": {"cpu": "1"}}
    command = job(program, "--nodes=3", WHOLE_NODE, pod=volume, container=mount)
    command.wait_for("mounted")
    name, pods = kubernetes.get("jobs")[0]["metadata"]["name"], list(map(kubernetes.pod, range(3)))
    assert f"shoal: running on Kubernetes job {name}, on 3 pods." in command.stdout
    assert json.loads(command.stdout.splitlines()[-1]) == [
        [pod, f"{name}-{index}", f"GPU-{pod}-0,GPU-{pod}-1", "1", "mounted"] for index, pod in enumerate(pods)
    ]

    [config] = kubernetes.get("secrets", f"--field-selector=metadata.name={name}")[0]["data"].values()
    secret = json.loads(base64.b64decode(config))["secret"]
    places = [
        Path(f"/proc/{pid}/{what}") for pid in kubernetes.processes() for what in ("environ", "cmdline")
    ]
    seen = [kubernetes.kubectl("get", "jobs,pods", "--output=json"), *(one.read_text() for one in places)]
    assert [text for text in seen if secret in text or config in text] == []

    touch(tmp_path / "go")
    command.finish()
    assert "data" not in kubernetes.get("secrets", f"--field-selector=metadata.name={name}")[0]
    kubernetes.kubectl("wait", "jobs", "--all", "--for=condition=Complete")
    assert kubernetes.processes() == []


def test_check_and_then_another_run_use_the_same_pods(submit):
    command = submit("--nodes=2", WHOLE_NODE, "--", "sh", "-c", "shoal check && shoal check --json", grace=30)
    output = command.finish()
    assert re.search(r"OK: .* on Kubernetes job shoal-\w+, on 2 pods", output)
    assert "Every host reaches every other." in output
    assert len(json.loads(output.splitlines()[-1])["hosts"]) == 2


def test_an_administrators_account_serves_in_place_of_a_role(kubernetes, job):
    def program():
        assert len(set(spawn(2, hosts=2).all(Actor.run)(pod_name).result())) == 2

    page = (Path(__file__).parents[3] / "docs/kubernetes.md").read_text()
    kubernetes.kubectl("create", "-f-", input=re.search(r"(?s)yaml\n([^`]*kind: RoleBinding.*?)```", page)[1])
    job(program, "--nodes=2", "--no-rbac", pod={"serviceAccountName": "shoal"}, user="eve").finish()


@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        ("delete", "Its pod was deleted."),
        ("evict", "Its pod was evicted: The node was low on resource: memory."),
        ("memory", "Its pod was OOMKilled: it went over its memory limit of 300Mi."),
    ],
)
def test_a_lost_pod_is_explained_and_its_replacement_rejoins(kubernetes, job, fault, cause):
    def program():
        mesh = spawn(2, gpus=2)
        before = mesh.all(Actor.run)(pod_name).result()
        print("ready")
        error = error_of(
            mesh[1].all(Actor.run)(lambda: len(b"x" * 2**30) if fault == "memory" else forever())
        )
        assert isinstance(error, shoal.HostLost), error
        print("lost:", error)
        mesh.restart(only_dead=True)
        after = mesh.all(Actor.run)(pod_name).result()
        assert after[0] == before[0]
        assert after[1] != before[1]

    command = job(program, "--nodes=2", WHOLE_NODE, "--memory-per-node=300Mi")
    command.wait_for("ready")
    if fault == "delete":
        kubernetes.kubectl("delete", "pod", kubernetes.pod(1), "--wait=false")
    if fault == "evict":
        kubernetes.kubectl("annotate", "pod", kubernetes.pod(1), "test/evict=now")
    assert cause in re.search("lost: actor.*", command.finish())[0]


def test_at_sigterm_a_host_hands_its_items_on_and_an_unused_one_ends_at_once(kubernetes, job, tmp_path):
    def program():
        queue, mesh = cluster.queue("items"), spawn(2, gpus=2)
        mesh[1].all(Actor.run)(lambda: queue.put(b"x" * 10**6).result()).result()
        print("ready")
        assert isinstance(error_of(mesh[1].all(Actor.run)(forever)), shoal.HostLost)
        assert queue.take(1).result() == [b"x" * 10**6]

    command = job(program, "--nodes=3", WHOLE_NODE, grace=600)
    command.wait_for("ready")
    kubernetes.kubectl("delete", "pod", kubernetes.pod(2), "--timeout=30s")
    kubernetes.kubectl("delete", "pod", kubernetes.pod(1), "--wait=false", "--grace-period=3")
    command.finish()


def test_a_pod_that_was_cut_off_joins_again(kubernetes, job):
    def program():
        mesh = spawn(2, gpus=2)
        before = mesh.all(Actor.run)(pod_name).result()
        print("ready")
        print("lost:", error_of(mesh[1].all(Actor.run)(forever)))
        mesh.restart()
        assert mesh.all(Actor.run)(pod_name).result() == before

    command = job(program, "--nodes=2", WHOLE_NODE, options={"lost_after": 3})
    command.wait_for("ready")
    first, second = (kubernetes.nodes[pod["spec"]["nodeName"]] for pod in kubernetes.get("pods"))
    first.drop(second)
    command.wait_for("lost: actor")
    first.mend()
    assert "Its pod" not in command.finish()


def test_pods_that_cannot_reach_the_driver_fail_the_start(kubernetes, job):
    def program():
        print("started")

    for node in kubernetes.nodes.values():
        node.drop(*(other for other in kubernetes.nodes.values() if other is not node))
    output = job(program, "--nodes=2", WHOLE_NODE, options={"join_timeout": 2}).finish(1)
    assert "runs, but did not join in 2 s (join_timeout)" in output


def test_a_run_whose_pods_do_not_all_fit_fails_with_the_schedulers_reason(kubernetes, job):
    def program():
        print("started")

    output = job(program, "--nodes=4", WHOLE_NODE, "--pending-timeout=5").finish(1)
    assert re.search("PlacementError: the run needs 4 pods, but .* 3 Insufficient nvidia.com/gpu", output)
    until(lambda: not kubernetes.processes())


def test_a_deleted_job_has_notice_on_every_pod_and_leaves_nothing(kubernetes, job):
    def program():
        mesh = spawn(2, gpus=2)
        mesh.all(Actor.run)(pod_name).result()
        try:
            forever("ready")
        except shoal.Terminated:
            time.sleep(2)
            print("saved on", len(set(mesh.all(Actor.run)(pod_name).result())))

    command = job(program, "--nodes=2", WHOLE_NODE, grace=600)
    command.wait_for("ready")
    kubernetes.kubectl("delete", "jobs", "--all")
    assert command.finish(143).endswith("saved on 2\n")
    assert "was deleted, with code 143" in command.stderr
    until(lambda: not kubernetes.left() and not kubernetes.processes())


def test_a_pool_grows_by_pods_moves_to_a_replaced_one_and_gives_them_back(kubernetes, job, tmp_path):
    def program():
        def pods_of_members(count):
            seen = set()
            while len(seen) < count:
                calls = [pool.call(Actor.run)(lambda: time.sleep(0.1) or pod_name()) for _ in range(count)]
                seen.update(call.result() for call in calls if not error_of(call))
            return seen

        timeouts.POD_IDLE = 1
        pool = spawn(1, gpus=2).pool()
        pool.resize(3).result()
        print("grown", len(pods_of_members(3)))
        assert "The job may have 3 pods" in raised(shoal.PlacementError, spawn, 1, gpus=1).__notes__[0]
        print("moved", len(pods_of_members(4)))
        pool.resize(1).result()
        wait_for("go")

    command = job(program, "--nodes=1", "--max-nodes=3", WHOLE_NODE)
    command.wait_for("grown 3")
    assert "adding 2 pods to the job, for mesh 'actor'" in command.stdout
    kubernetes.kubectl("delete", "pod", kubernetes.pod(1), "--wait=false")
    command.wait_for("moved 4")
    until(lambda: len(kubernetes.get("pods")) == 1)
    touch(tmp_path / "go")
    command.finish()


def test_a_pool_without_gpus_grows_once_it_has_every_cpu(job):
    def program():
        pool = spawn(1).pool()
        pool.resize(3).result()  # and the third shares a CPU

    output = job(program, "--max-nodes=2", "--cpus-per-node=1").finish()
    assert output.count("adding 1 pod to the job") == 1


def test_grpo_trains_on_two_pods_through_the_loss_of_one(kubernetes, submit, tmp_path):
    save_tiny_model(tmp_path / "model")
    prompts = [f"{'please ' * before}say{' now' * after}" for before in range(4) for after in range(4)]
    write_rows(tmp_path / "prompts.jsonl", [{"prompt": one, "answer": 2} for one in prompts])
    (tmp_path / "reward.py").write_text(
        "import os, time\n\n"
        "def reward(completions, answer, **_):\n"
        "    time.sleep(0.5 * (not os.path.exists('hurry')))\n"
        "    return [float(text.endswith(str(answer[0]))) for text in completions]\n"
    )
    task = "--model=model --data=prompts.jsonl --reward=reward.py:reward --max-new-tokens=1 --lr=0.01"
    shape = (
        "--steps=40 --prompts=4 --group=8 --checkpoint-every=2 --trainers=2 --samplers=2 --hosts=2 --out=out"
    )
    command = submit("--nodes=2", "--cpus-per-node=3", "--", "shoal", "grpo", *task.split(), *shape.split())
    until(lambda: (tmp_path / "out/checkpoints/step-2").exists() or command.process.poll() is not None)
    kubernetes.kubectl("delete", "pod", kubernetes.pod(1), "--wait=false")
    command.wait_for("The trainers go back to step")
    touch(tmp_path / "hurry")
    assert "Its pod was deleted." in command.finish()
    scores = lines_of(tmp_path / "out/metrics.jsonl", "held_out")
    assert scores[-1]["step"] == 40
    assert scores[-1]["held_out"] > 0.9 > scores[0]["held_out"]
