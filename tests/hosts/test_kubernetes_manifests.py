"""What `shoal submit --engine kubernetes` does with no cluster. on_kubernetes/ has the tests with one."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

import shoal
from shoal._cli import main
from shoal._engines.kubernetes.pods import CONTAINER, Pod

PAGE = (Path(__file__).parents[2] / "docs/kubernetes.md").read_text()
TEMPLATE = re.search(r"(?s)```yaml\n(.*?)```", PAGE)[1]
QUEUE = "kueue.x-k8s.io/queue-name"
SPEC = {"nodeSelector": {"a": "b"}, "containers": [{"name": "main", "image": "mine"}]}
POD = {"metadata": {"labels": {"team": "x"}}, "spec": SPEC}


@pytest.fixture
def submit(tmp_path, monkeypatch, capsys):
    """Returns what it printed. The only kubeconfig is one that is not there."""
    monkeypatch.setenv("KUBECONFIG", str(tmp_path / "kubeconfig"))

    def submit(*arguments, template=None, code=0):
        if template is not None:
            (tmp_path / "pod.yaml").write_bytes(template.encode() if isinstance(template, str) else template)
        source = ["--image=a"] if template is None else ["--pod-template", str(tmp_path / "pod.yaml")]
        outcome = main(["submit", "--engine=kubernetes", *source, *arguments]), *capsys.readouterr()
        assert outcome[0] == code, outcome
        return outcome[2 if code else 1]

    return submit


@pytest.fixture
def made(submit):
    def made(*arguments, **options):
        command = () if "--" in arguments else ("--", "true")
        printed = submit("--dry-run", *arguments, *command, **options)
        return {one["kind"]: one for one in yaml.safe_load_all(printed)}

    return made


def spec_of(manifests):
    return manifests["Job"]["spec"]["template"]["spec"]


def container_of(manifests):
    return spec_of(manifests)["containers"][0]


def test_the_kubelet_is_kept_from_expanding_users_text(made):
    container = container_of(made("--env=A=$(B) $$ =", "--", "echo", "$(HOME)", "a\n\x85 é", "", "--nodes"))
    assert container["args"] == ["echo", "$$(HOME)", "a\n\x85 é", "", "--nodes"]
    assert {"name": "A", "value": "$$(B) $$$$ ="} in container["env"]


def test_words_that_only_kubectl_would_misread_are_quoted(submit):
    assert '- "y"\n        - "1e3"\n        - "0o17"\n' in submit("--dry-run", "--", "y", "1e3", "0o17")


@pytest.mark.parametrize(
    ("name", "stem"), [("My Run_1.5", "my-run-1-5"), ("☃", "shoal"), ("a" * 39 + " b" * 40, "a" * 39)]
)
def test_any_name_serves(made, name, stem):
    metadata = made("--name", name)["Job"]["metadata"]
    assert re.fullmatch(stem + "-[0-9a-f]{6}", metadata["name"])
    assert metadata["annotations"]["shoal/name"] == name


def test_permissions_follow_what_the_job_may_do(made):
    def granted(*arguments):
        return [rule["resources"] for rule in made(*arguments)["Role"]["rules"]]

    assert list(made()) == ["Job"]
    assert granted("--nodes=2") == [["secrets"], ["pods"]]
    assert granted("--max-nodes=2") == [["secrets"], ["pods"], ["jobs"]]
    template = "serviceAccountName: mine\ncontainers: [{image: a}]"
    theirs = made("--nodes=2", template=template)
    assert "ServiceAccount" not in theirs
    assert theirs["RoleBinding"]["subjects"] == [{"kind": "ServiceAccount", "name": "mine"}]
    assert list(made("--nodes=2", "--no-rbac", template=template)) == ["Job", "Secret"]


def test_a_pod_that_its_node_could_not_start_does_not_fail_the_job(made):
    rules = made("--nodes=2")["Job"]["spec"]["podFailurePolicy"]["rules"]
    [codes] = (rule["onExitCodes"] for rule in rules if rule["action"] == "FailJob")
    assert (codes["operator"], 128 in codes["values"]) == ("NotIn", True)


def test_the_pages_template_passes_through_and_flags_outrank_it(made):
    manifests = made("--image=new", "--env=SHOAL_RUNS_DIR=/x", "--gpus-per-node=8", template=TEMPLATE)
    spec, container = spec_of(manifests), container_of(manifests)
    assert (spec["terminationGracePeriodSeconds"], spec["nodeSelector"]) == (125, {"accelerator": "h100"})
    assert [mount["mountPath"] for mount in container["volumeMounts"]] == ["/data", "/dev/shm"]
    assert (container["image"], container["resources"]["limits"]) == ("new", {"nvidia.com/gpu": "8"})
    assert [one["value"] for one in container["env"] if one["name"] == "SHOAL_RUNS_DIR"] == ["/x"]
    assert container["env"][-1]["valueFrom"] == {"secretKeyRef": {"name": "hub", "key": "token"}}


@pytest.mark.parametrize(
    "template",
    [
        json.dumps({"kind": "Pod", **POD}),
        json.dumps({"kind": "PodTemplate", "template": POD}),
        json.dumps({"kind": "Job", "spec": {"backoffLimit": 4, "selector": {}, "template": POD}}),
        "---\n" + yaml.dump(POD) + "  volumes:\n---\n",
        yaml.dump(POD).replace("\n", "\r\n").encode("utf-16"),
    ],
)
def test_a_template_has_many_forms(made, template):
    manifests = made(template=template)
    assert (spec_of(manifests)["nodeSelector"], container_of(manifests)["image"]) == ({"a": "b"}, "mine")
    assert manifests["Job"]["metadata"]["labels"]["team"] == "x"
    assert not manifests["Job"]["spec"].keys() & {"backoffLimit", "selector"}


def test_kueues_labels_go_on_the_job_and_its_topology_on_the_pods(made):
    topology = {"kueue.x-k8s.io/podset-required-topology": "rack"}
    metadata = {
        "labels": {QUEUE: "research", "job-name": "old", "day": "2027-01-04"},
        "annotations": topology,
    }
    template = yaml.dump({"metadata": metadata, "spec": SPEC}).replace("'", "")
    job = made(template=template)["Job"]
    own, pods = job["metadata"], job["spec"]["template"]["metadata"]
    assert (own["labels"][QUEUE], pods["labels"]["day"]) == ("research", "2027-01-04")
    assert not pods["labels"].keys() & {QUEUE, "job-name"}
    assert topology.items() <= pods["annotations"].items()


@pytest.mark.parametrize(
    ("limit", "seconds"),
    [("90", 5400), ("1:30", 90), ("12:00:01", 43201), ("2-1", 176400), ("1-0:30", 88200)],
)
def test_a_time_limit_reads_as_under_slurm(made, limit, seconds):
    assert made("--time", limit)["Job"]["spec"]["activeDeadlineSeconds"] == seconds


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["--label=team=my team"], "the label team cannot be 'my team'"),
        (["--label=team=a\n"], "the label team cannot be"),
        (["--queue", "q" * 64], "at most 63 letters"),
        (["--label=a b=c"], "'a b' cannot be a label's key"),
        (["--label=team"], "--label takes NAME=VALUE"),
        (["--env=SHOAL_POD_INDEX=0"], "cannot be a variable's name"),
        (["--env=A=\udcff"], "only UTF-8 text"),
        (["--memory-per-node=64"], "such as 512Mi or 64Gi"),
        (["--time=2h"], "--time is a limit such as"),
        (["--nodes=3", "--max-nodes=2"], "--max-nodes 2 is less than --nodes 3"),
        (["--max-nodes=2", "--queue=q"], "Kueue stops a job whose size changes"),
        (["--annotation=kueue.x-k8s.io/job-min-parallelism=1"], "cannot be admitted in part"),
        (["--nodes=2", "--no-rbac"], "needs a --pod-template with a serviceAccountName"),
        (["--partition=a"], "--partition is an option of --engine slurm"),
        (["--engine=slurm"], "--image is an option of --engine kubernetes"),
        (["--image="], "give --image"),
    ],
)
def test_bad_flags_are_named(submit, arguments, cause):
    assert cause in submit("--dry-run", *arguments, "--", "true", code=2)


@pytest.mark.parametrize(
    ("template", "cause"),
    [
        ("", "it has 0 manifests"),
        (f"{TEMPLATE}---\nkind: PersistentVolumeClaim", "it has 2 manifests"),
        ("kind: Deployment", "its kind is 'Deployment'"),
        ("- a", "it must be a Pod"),
        ("spec:\n\tcontainers: []", "line 2"),
        (f"{TEMPLATE}  volumes: []\n", "sets 'volumes' a second time"),
        (f"{TEMPLATE}tolerations: []\n", "'tolerations' is no field of a manifest"),
        ("containers: {image: a}", "containers must be a list"),
        ("containers: [{image: a, env: [A=1]}]", "env must be a list"),
        ("containers: [{image: a}, {image: b}]", "Move the sidecars to initContainers"),
        (TEMPLATE.replace("team: research", "team: 1"), "the label team must be text"),
        (f"{TEMPLATE}  automountServiceAccountToken: false", "automountServiceAccountToken must be true"),
    ],
)
def test_bad_templates_are_named(submit, template, cause):
    assert cause in submit("--dry-run", "--nodes=2", "--", "true", template=template, code=2)


def test_a_missing_or_wrong_kubeconfig_is_named(submit, tmp_path):
    assert "there is no kubeconfig at" in submit("--", "true", code=1)
    (tmp_path / "kubeconfig").write_text("contexts: []")
    assert re.search("cannot use the kubeconfig .* other", submit("--context=other", "--", "true", code=1))


def test_outside_a_pod_the_engine_says_how_to_get_one():
    with pytest.raises(shoal.Error, match="shoal submit --engine kubernetes"):
        shoal.start("kubernetes")


def test_a_job_of_one_pod_runs_with_no_client(made):
    program = "import shoal, sys; shoal.start().stop(); sys.exit(5 + ('kubernetes' in sys.modules))"
    container = container_of(made("--", sys.executable, "-c", program))
    variables = {one["name"]: one.get("value", "0") for one in container["env"]}
    command = [sys.executable, "-m", *container["command"], *container["args"]]
    done = subprocess.run(command, env=os.environ | variables, capture_output=True, text=True)
    assert done.returncode == 5
    assert re.fullmatch(r"shoal: running on Kubernetes job shoal-\w+, on 1 pod.\n", done.stderr)


@pytest.mark.parametrize(
    ("status", "words"),
    [
        (
            {"phase": "Failed", "reason": "UnexpectedAdmissionError", "message": "no healthy devices."},
            "failed (UnexpectedAdmissionError): no healthy devices",
        ),
        (
            {
                "phase": "Failed",
                "initContainerStatuses": [{"name": "a", "state": {"terminated": {"exitCode": 2}}}],
            },
            "failed, since its init container a ended with code 2",
        ),
        (
            {
                "conditions": [
                    {"type": "DisruptionTarget", "status": "True", "reason": "PreemptionByScheduler"}
                ]
            },
            "was preempted for a pod of higher priority",
        ),
        ({"conditions": [{"type": "DisruptionTarget", "status": "False"}]}, ""),
    ],
)
def test_statuses_that_the_kubelets_stand_in_never_writes(status, words):
    metadata = {"name": "a", "annotations": {CONTAINER: "main"}}
    assert Pod({"metadata": metadata, "spec": SPEC, "status": status}).fate == words
