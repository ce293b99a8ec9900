"""`shoal submit` on a real control plane. test_kubernetes_runs.py has the jobs that run meshes."""

import json
import os
import re
import signal
import sys
import time
from pathlib import Path

import pytest
import yaml
from prelude import forever, touch, wait_for
from scripting import script_of
from slurm_cluster import until

pytestmark = [pytest.mark.slow, pytest.mark.timeout(120, func_only=True)]

WORDS = [
    "it's",
    '"so"',
    "$HOME `id` $(HOSTNAME) $(TEXT)",
    "$$",
    "$$(TEXT)",
    "$(",
    "a\nb\r\n",
    "",
    "é ☃",
    "--",
]
WORDS += ["y", "1e3", "0o17", "null", "- a: b # c", "--nodes"]
NAME = 'My "run": #1 $(TEXT) ☃'


def python(program):
    return "--", "python", "-c", script_of(program)


def patient():
    """Says so at SIGTERM and then ends well, and ends at once when it is run again."""
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
    if os.path.exists("began"):
        print("again")
        sys.exit(7)
    touch("began")
    print("start")
    signal.sigwait([signal.SIGTERM])
    print("checkpoint")


def until_told():
    wait_for("go")


def test_text_stays_text(kubernetes, submit):
    def program():
        print(json.dumps([os.environ["TEXT"], os.environ["THEIRS"], *sys.argv[1:]]))

    text = " ".join(WORDS)
    flags = ["--name", NAME, "--env", f"TEXT={text}", "--label", "a.io/b=1e3", "--annotation", f"note={text}"]
    theirs = {"env": [{"name": "THEIRS", "value": "<$(TEXT)>"}]}
    output = submit(*flags, *python(program), *WORDS, container=theirs).finish()
    assert json.loads(output) == [text, f"<{text}>", *WORDS]
    [metadata] = (job["metadata"] for job in kubernetes.get("jobs"))
    assert re.fullmatch("my-run-1-text-[0-9a-f]{6}", metadata["name"])
    assert (metadata["annotations"]["shoal/name"], metadata["annotations"]["note"]) == (NAME, text)
    assert metadata["labels"]["a.io/b"] == "1e3"


def test_the_server_takes_a_dry_runs_manifests_as_they_were_meant(kubernetes):
    shape = ["--nodes=2", "--max-nodes=4", "--gpus-per-node=8", "--cpus-per-node=96", "--memory-per-node=1Ti"]
    more = ["--time=2-0", "--name", NAME, "--queue=y", "--annotation=kueue.x-k8s.io/elastic-job=true"]
    printed = kubernetes.submit("--dry-run", "--image=a/b:1", *shape, *more, "--", *WORDS).finish()
    assert kubernetes.left() == []
    strictly = "--dry-run=server", "--validate=strict", "--output=jsonpath={@}{'\\n'}"
    made = list(map(json.loads, kubernetes.kubectl("create", "-f-", *strictly, input=printed).splitlines()))
    assert [one["kind"] for one in made] == ["Job", "Secret", "Role", "RoleBinding", "ServiceAccount"]
    [container] = made[0]["spec"]["template"]["spec"]["containers"]
    assert [word.replace("$$", "$") for word in container["args"]] == WORDS
    assert made[0]["metadata"]["labels"]["kueue.x-k8s.io/queue-name"] == "y"


@pytest.mark.parametrize(("ending", "code", "outcome"), [("exit 0", 0, "Complete"), ("exit 3", 3, "Failed")])
def test_the_job_and_its_hosts_end_as_the_command_does(kubernetes, submit, ending, code, outcome):
    command = submit(
        "--nodes=2", "--", "sh", "-c", f"echo out; echo err >&2; printf end; {ending}", grace=600
    )
    assert command.finish(code) == "out\nerr\nend"
    kubernetes.kubectl("wait", "jobs", "--all", f"--for=condition={outcome}")
    assert kubernetes.processes() == []


def test_a_host_that_has_missed_its_sigterm_ends_all_the_same(kubernetes, submit, tmp_path):
    submit(
        "--nodes=2", "--detach", *python(until_told), grace=100, notes={"test/miss-sigterm": "yes"}
    ).finish()
    kubernetes.pod(1)
    touch(tmp_path / "go")
    kubernetes.kubectl("wait", "jobs", "--all", "--for=condition=Complete")


def test_a_killed_driver_fails_the_job_and_is_not_run_again(kubernetes, submit, tmp_path):
    def program():
        with open("starts", "a") as starts:
            print("start", file=starts)
        print(len(b"x" * 2**30))

    command = submit("--nodes=2", "--requeue", "--memory-per-node=200Mi", *python(program))
    command.finish(137)
    assert "was OOMKilled: it went over its memory limit of 200Mi" in command.stderr
    kubernetes.kubectl("wait", "jobs", "--all", "--for=condition=Failed")
    assert (tmp_path / "starts").read_text() == "start\n"
    assert kubernetes.processes() == []


@pytest.mark.parametrize(("flags", "code", "more"), [([], 143, ""), (["--requeue"], 7, "again\n")])
def test_an_evicted_driver_has_notice_and_is_run_again_if_asked(kubernetes, submit, flags, code, more):
    command = submit(*flags, *python(patient))
    command.wait_for("start\n")
    pod = kubernetes.pod(0)
    eviction = {"apiVersion": "policy/v1", "kind": "Eviction", "metadata": {"name": pod}}
    path = f"/api/v1/namespaces/lab/pods/{pod}/eviction"
    kubernetes.kubectl("create", f"--raw={path}", "-f-", input=json.dumps(eviction))
    assert command.finish(code) == f"start\ncheckpoint\n{more}"
    assert f"the driver's pod {pod} was evicted, as when its node is drained" in command.stderr


def test_a_queue_can_hold_the_job_and_take_it_back(kubernetes, tmp_path):
    """As Kueue does, through `suspend`."""
    pod = {"spec": {"containers": [{"image": "shoal:test", "workingDir": str(tmp_path)}]}}
    (template := tmp_path / "job.json").write_text(
        json.dumps({"kind": "Job", "spec": {"suspend": True, "template": pod}})
    )
    flags = "--pod-template", template, "--nodes=2", "--queue=research", "--pending-timeout=10"
    command = kubernetes.submit(*flags, *python(patient))

    def suspend(value):
        [job] = kubernetes.get("jobs")
        kubernetes.kubectl(
            "patch", "job", job["metadata"]["name"], "-p", json.dumps({"spec": {"suspend": value}})
        )

    command.wait_for("waits for Kueue to admit it from the queue research")
    assert kubernetes.get("pods") == []
    suspend(False)
    command.wait_for("start\n")
    suspend(True)
    command.wait_for("from the queue research again")
    until(lambda: not kubernetes.get("pods"))
    suspend(False)
    assert command.finish(7) == "start\ncheckpoint\nagain\n"


def test_the_time_limit_gives_notice_through_a_script(submit):
    command = submit("--time=0:6", "--", "sh", "-c", 'python -c "$0"; echo never', script_of(patient))
    assert command.finish(143) == "start\ncheckpoint\n"
    assert "reached its time limit" in command.stderr


def test_a_job_that_cannot_be_placed_says_why_and_is_deleted(kubernetes, submit):
    command = submit("--nodes=2", "--gpus-per-node=8", "--pending-timeout=2", "--", "true")
    command.finish(1)
    last = command.stderr.splitlines()[-1]
    assert "could not start, and is deleted" in last
    assert "cannot be placed: 0/3 nodes are available: 3 Insufficient nvidia.com/gpu" in last
    until(lambda: not kubernetes.left())


def test_hosts_do_not_wait_for_ever_for_a_driver(kubernetes, submit):
    """Only the driver's pod finds no node, and nobody follows the job."""
    gate = {"schedulingGates": [{"name": "test/gate"}]}
    submit("--nodes=2", "--pending-timeout=1", "--detach", "--", "true", pod=gate).finish()
    [host] = until(lambda: kubernetes.get("pods", "--selector=batch.kubernetes.io/job-completion-index=1"))
    name = host["metadata"]["name"]
    kubernetes.kubectl("patch", "pod", name, "--type=merge", "-p", '{"spec": {"schedulingGates": []}}')
    kubernetes.kubectl("wait", "jobs", "--all", "--for=condition=Failed")
    assert "ending the job, which has no driver" in kubernetes.kubectl("logs", name)


@pytest.mark.parametrize(
    ("image", "code", "cause"),
    [
        (
            "shaol:test",
            1,
            'cannot pull the image shaol:test (ImagePullBackOff): Back-off pulling image "shaol',
        ),
        ("bare:test", 128, "could not run `shoal`, which its image must have on PATH"),
    ],
)
def test_a_bad_image_is_named(kubernetes, submit, image, code, cause):
    command = submit("--image", image, "--pending-timeout=3", "--", "true")
    command.finish(code)
    assert cause in command.stderr
    until(lambda: all(job["status"].get("conditions") for job in kubernetes.get("jobs")))


def test_a_command_that_is_not_there_is_named(submit):
    assert submit("--", "pyhton").finish(127) == "shoal: cannot run 'pyhton': No such file or directory\n"


def test_a_quota_that_holds_pods_back_is_named(kubernetes, submit):
    kubernetes.kubectl("create", "quota", "small", "--hard=pods=0")
    until(lambda: kubernetes.get("quota")[0]["status"])
    command = submit("--pending-timeout=3", "--", "true")
    command.finish(1)
    assert re.search("is deleted: .* no pod for the driver: .*exceeded quota: small", command.stderr)
    until(lambda: not kubernetes.left())


def test_the_jobs_account_has_the_pull_secrets_of_the_default_one(kubernetes, submit):
    secrets = [{"name": "registry"}]
    kubernetes.kubectl("patch", "serviceaccount/default", "-p", json.dumps({"imagePullSecrets": secrets}))
    submit("--nodes=2", "--", "true").finish()
    assert kubernetes.get("pods")[0]["spec"]["imagePullSecrets"] == secrets


def test_the_pages_template_meets_the_restricted_standard(kubernetes):
    page = (Path(__file__).parents[3] / "docs/kubernetes.md").read_text()
    (template := kubernetes.folder / "pod.yaml").write_text(re.search(r"(?s)```yaml\n(.*?)```", page)[1])
    job = yaml.safe_load(kubernetes.submit("--dry-run", "--pod-template", template, "--", "true").finish())
    pod = {
        "apiVersion": "v1",
        "kind": "Pod",
        "metadata": {"name": "a"},
        "spec": job["spec"]["template"]["spec"],
    }
    kubernetes.kubectl("create", "namespace", "strict")
    kubernetes.kubectl("label", "namespace", "strict", "pod-security.kubernetes.io/enforce=restricted")
    until(lambda: kubernetes.get("serviceaccounts", "--namespace=strict"))
    kubernetes.kubectl("create", "-f-", "--namespace=strict", "--dry-run=server", input=json.dumps(pod))


def test_ctrl_c_leaves_the_job_and_says_how_to_end_it(kubernetes, submit):
    command = submit("--nodes=2", *python(patient))
    command.wait_for("start\n")
    command.process.send_signal(signal.SIGINT)
    command.finish(130)
    assert len(kubernetes.left()) == 7
    kubernetes.kubectl(*re.search("To end it: kubectl (.*)", command.stderr)[1].split())
    until(lambda: not kubernetes.left() and not kubernetes.processes())


def test_output_is_whole_through_broken_streams_and_a_restart_of_the_server(kubernetes, submit, tmp_path):
    def program():
        for part in range(2):
            for number in range(100):
                print(f"line {part} {number // 2}")  # each one twice
                time.sleep(0.03)
            wait_for("go")

    command = submit(*python(program), notes={"test/break-logs": "37"})
    command.wait_for("line 0 40")
    kubernetes.restart_api_server()
    touch(tmp_path / "go")
    lines = [f"line {part} {number // 2}" for part in range(2) for number in range(100)]
    assert command.finish().splitlines() == lines


def test_a_misspelt_field_is_refused(kubernetes, submit):
    command = submit("--nodes=2", "--", "true", pod={"nodeSelecter": {"a": "b"}})
    command.finish(1)
    assert 'unknown field "spec.template.spec.nodeSelecter"' in command.stderr
    assert kubernetes.left() == []


def test_the_context_and_the_namespace_choose_where(submit):
    command = submit("--context=elsewhere", "--", "true")
    command.finish(1)
    assert 'cannot create resource "jobs" in API group "batch" in the namespace "default"' in command.stderr
    submit("--context=elsewhere", "--namespace=lab", "--", "true").finish()


def test_a_user_who_may_not_make_roles_is_told_what_to_do(kubernetes, submit):
    command = submit("--nodes=2", "--", "true", user="eve")
    command.finish(1)
    assert 'cannot create resource "roles"' in command.stderr
    assert "--no-rbac" in command.stderr
    until(lambda: not kubernetes.left())


def test_the_pods_may_do_no_more_than_they_need(kubernetes, submit):
    def program():
        forever()

    job = submit("--nodes=2", "--detach", *python(program)).finish().strip()

    def may(*what):
        return kubernetes.kubectl(
            "auth", "can-i", *what, f"--as=system:serviceaccount:lab:{job}", check=False
        )

    assert may("patch", f"secrets/{job}") == "yes"
    refused = ["list secrets", "get secrets/other", "create pods", "delete pods", f"patch jobs/{job}"]
    assert [may(*what.split()) for what in refused] == ["no"] * len(refused)
