"""How `shoal submit` reads records of pods and jobs that the test cluster never writes, or only slowly."""

import json
import threading
import time
from types import SimpleNamespace

import pytest

from shoal._engines.kubernetes import pods, submission
from shoal._engines.kubernetes.api import ApiError
from shoal._engines.kubernetes.logs import output_of
from shoal._engines.kubernetes.manifests import Manifests
from shoal._engines.kubernetes.pods import CONTAINER, FAILURES, Patience, Pod
from shoal._engines.kubernetes.this_pod import JobSettings
from shoal._util import timeouts

pytestmark = pytest.mark.timeout(20)

SETTINGS = JobSettings("train", nodes=1, max_nodes=1, requeue=0, grace=0, pending_timeout=900)
IMAGE = "registry.example/denied:1"
RUNNING = {"running": {"startedAt": "2027-01-04T10:00:00Z"}}
DELETED = {"deletionTimestamp": "2027-01-04T11:00:00Z", "deletionGracePeriodSeconds": 0}
UNKNOWN = {"terminated": {"exitCode": 137, "reason": "ContainerStatusUnknown", "startedAt": None}}
STAMP = b"2027-01-04T10:00:00.000000001Z "


@pytest.fixture(autouse=True)
def hurry(monkeypatch):
    monkeypatch.setattr(timeouts, "POD_LOOK", 0.002)
    monkeypatch.setattr(timeouts, "POD_SILENCE", 0.05)


def pod(state, phase="Running", *, failures=0, sidecars=(), metadata=(), container=(), **status):
    name, notes = f"train-0-{failures}", {CONTAINER: "main", FAILURES: str(failures)}
    own = {"name": "main", "image": IMAGE, "state": state, **dict(container)}
    return {
        "metadata": {"name": name, "uid": name, "annotations": notes, **dict(metadata)},
        "spec": {"nodeName": "n1", "containers": [{"name": one} for one in ("main", *sidecars)]},
        "status": {"phase": phase, "containerStatuses": [own], **status},
    }


def waiting(reason, message=""):
    return pod({"waiting": {"reason": reason, "message": f'pulling "{IMAGE}": {message}'}}, "Pending")


def event(reason, message, minute):
    about, when = {"kind": "Job", "name": "train"}, f"2027-01-04T10:{minute:02}:00Z"
    said = {"reason": reason, "message": message, "lastTimestamp": when}
    return {"metadata": {"uid": when}, "involvedObject": about, **said}


class Records:
    """In an `Api`'s place. Nothing changes, and the log of a pod that runs never ends."""

    def __init__(self, *pods, events=(), suspend=False):
        job = {"metadata": {"name": "train", "uid": "1"}, "spec": {"suspend": suspend}}
        self.lists = {"jobs": [job], "pods": pods, "events": events}
        self.changes, self.said, self.closed = [], [], threading.Event()

    def get(self, path, fieldSelector="", **_):
        is_of_stops = "reason=Stopped" in fieldSelector
        items = [one for one in self.lists[path] if (one.get("reason") == "Stopped") == is_of_stops]
        return {"items": items, "metadata": {"resourceVersion": "1"}}

    def lines(self, path, **_):
        if not path.endswith("/log") or Pod(self.lists["pods"][0]).is_running:
            self.closed.wait()
        yield from ()

    def delete(self, path):
        self.changes.append(f"delete {path}")

    def patch(self, _, body):
        self.changes.append(json.dumps(body["spec"]))

    def follow(self, **settings):
        try:
            return submission.Follower(self, SETTINGS._replace(**settings), self.said.append, print).follow()
        finally:
            self.closed.set()


@pytest.mark.parametrize(
    ("states", "limit"),
    [
        ([("ErrImagePull", "i/o timeout"), ("ImagePullBackOff",)], 900),
        ([("ErrImagePull", "pull QPS exceeded")], 900),
        ([("ErrImagePull", "not found"), ("ImagePullBackOff",)], 60),
        ([("ErrImagePull", "401 Unauthorized"), ("ErrImagePull", "unexpected EOF")], 900),
        ([("ImagePullBackOff", "pull access denied")], 60),
        ([("InvalidImageName",)], 60),
    ],
)
def test_only_a_refused_image_has_the_short_limit(monkeypatch, states, limit):
    def verdict_at(seconds, state):
        monkeypatch.setattr(pods, "time", SimpleNamespace(monotonic=lambda: seconds))
        return patience.verdict([Pod(waiting(*state))])

    patience = Patience(900)
    assert not verdict_at(0, states[0])
    assert not verdict_at(limit - 1, states[-1])
    assert f"cannot pull the image {IMAGE}" in verdict_at(limit, states[-1])


@pytest.mark.parametrize(("container", "code"), [({}, None), ({"containerID": "containerd://1"}, 137)])
def test_a_code_alone_does_not_show_that_a_pod_has_started(container, code):
    one = Pod(pod(UNKNOWN, "Failed", metadata=DELETED, container=container))
    assert (one.has_started, one.code, one.has_ended, one.fate) == (bool(code), code, True, "was deleted")


def test_a_node_that_cannot_start_a_pod_is_blamed():
    one = Pod(pod({"terminated": {"exitCode": 128, "reason": "StartError", "message": "nvml error"}}))
    assert one.fate == "could not be started by its node n1: nvml error"


def test_a_job_that_gets_no_pod_is_deleted_with_the_last_refusal():
    records = Records(events=[event("FailedCreate", "violates", 2), event("FailedCreate", "quota", 1)])
    assert records.follow(pending_timeout=0.2) == 1
    assert records.said[-1].endswith("Kubernetes has made no pod for the driver: violates")
    assert records.changes == ["delete jobs/train"]


def test_a_job_that_kueue_has_deactivated_ends_and_one_that_it_has_preempted_waits(monkeypatch):
    def sleep(seconds):
        if next(looks, None) is None:
            raise TimeoutError
        time.sleep(seconds)

    why = "The workload is deactivated due to exceeding the maximum execution time"
    records = Records(events=[event("Stopped", why, 1)], suspend=True)
    assert records.follow() == 143
    assert why in "".join(records.said)
    assert records.changes == ["delete jobs/train"]

    looks = iter(range(30))
    monkeypatch.setattr(submission, "time", SimpleNamespace(monotonic=time.monotonic, sleep=sleep))
    with pytest.raises(TimeoutError):
        Records(events=[event("Stopped", why, 1), event("Stopped", "Preempted", 2)], suspend=True).follow(
            pending_timeout=0
        )


def test_a_driver_on_a_dead_node_is_given_up():
    records = Records(pod(RUNNING, metadata=DELETED))
    assert records.follow() == 1
    assert records.changes == ['{"activeDeadlineSeconds": 1}']
    records = Records(pod(RUNNING, metadata=DELETED))
    records.lists["jobs"] = []
    assert (records.follow(), records.changes) == (143, [])


def test_a_job_whose_init_container_fails_does_not_go_on():
    first = {"name": "fetch", "image": IMAGE, "state": {"terminated": {"exitCode": 2}}}
    records = Records(pod(UNKNOWN, "Failed", initContainerStatuses=[first]), pod({}, "Pending", failures=1))
    assert records.follow() == 1
    assert "its init container fetch ended with code 2" in records.said[0]
    assert records.changes == ['{"activeDeadlineSeconds": 1}']


@pytest.mark.parametrize(("code", "sidecars"), [(0, []), (3, []), (0, ["proxy"]), (137, ["proxy"])])
def test_a_job_is_deleted_if_a_sidecar_would_keep_it_going(code, sidecars):
    records = Records(pod({"terminated": {"exitCode": code}}, sidecars=sidecars))
    assert records.follow() == code
    assert records.changes == ["delete jobs/train"] * len(sidecars)


@pytest.mark.parametrize(("status", "is_deleted"), [(0, True), (504, True), (403, False), (409, False)])
def test_a_job_that_may_have_been_stored_is_deleted(status, is_deleted):
    def create(*_):
        raise ApiError("no", status)

    deleted = []
    with pytest.raises(ApiError):
        submission.create(SimpleNamespace(create=create, delete=deleted.append), Manifests(SETTINGS, {}, []))
    assert deleted == ["jobs/train"] * is_deleted


def test_output_outlasts_a_401_and_keeps_its_last_part_through_a_kubelets_complaint():
    def lines(*_, **__):
        if isinstance(answer := answers.pop(0), ApiError):
            raise answer
        return answer

    def latest():
        return Pod(pod(RUNNING if len(answers) > 1 else {"terminated": {"exitCode": 0}}))

    complaint, complaints = "unable to retrieve container logs for containerd://1", []
    answers = [ApiError("Unauthorized", 401), [STAMP + b"one\n", STAMP + b"tw"], [complaint.encode()]]
    assert b"".join(output_of(SimpleNamespace(lines=lines), latest, complaints.append)) == b"one\ntw"
    assert complaints == ["Unauthorized", complaint]
