"""A job from outside: making it, and following it to its end."""

import contextlib
import math
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future

from shoal._errors import Error
from shoal._util import signals, timeouts
from shoal._util.words import indented, time_span

from .api import Api, ApiError, Object
from .logs import output_of
from .manifests import QUEUE_LABEL, Manifests
from .pods import JOB_LABEL, Patience, Pod, by_cause, conditions_of
from .this_pod import REPLACED, TERMINATED, JobSettings
from .watch import Watch

# A pod's own status says these better.
_KNOWN_WARNINGS = "FailedScheduling", "Failed", "BackOff", "InspectFailed", "Evicted", "PodFailurePolicy"
_DEACTIVATED = "was deactivated by Kueue"


def create(api: Api, manifests: Manifests) -> None:
    """All or nothing. The Job comes first, so that nothing is ever there without its owner."""
    name = manifests.settings.job
    with contextlib.ExitStack() as undo:
        with signals.held():
            try:
                made = api.create("jobs", manifests.job)
            except ApiError as error:
                if not 400 <= error.status < 500:  # it may have been stored, and only the answer lost
                    _delete(api, name)
                raise
            undo.callback(_delete, api, name)
        owner = {"apiVersion": "batch/v1", "kind": "Job", "name": name, "uid": made["metadata"]["uid"]}
        for one in manifests.owned:
            if one["kind"] == "ServiceAccount":
                one = one | _default_pull_secrets(api)
            try:
                metadata = one["metadata"] | {"ownerReferences": [owner]}
                api.create(f"{one['kind'].lower()}s", one | {"metadata": metadata})
            except ApiError as error:
                if error.status != 403 or one["kind"] == "Secret":
                    raise
                advice = "To use an account that an administrator has set up, add --no-rbac."
                raise Error(f"{error}\n  {advice}") from None
        undo.pop_all()


def _default_pull_secrets(api: Api) -> Object:
    """So that an image which any pod of the namespace can pull serves the job's own account too."""
    with contextlib.suppress(ApiError, KeyError):
        return {"imagePullSecrets": api.get("serviceaccounts/default")["imagePullSecrets"]}
    return {}


def _delete(api: Api, job: str) -> None:
    with contextlib.suppress(ApiError):  # the first error matters more
        api.delete(f"jobs/{job}")


class Follower:
    def __init__(
        self, api: Api, settings: JobSettings, say: Callable[[str], None], show: Callable[[bytes], None]
    ) -> None:
        self._api, self._settings, self._say, self._show = api, settings, say, show
        self._name = settings.job
        self._jobs = Watch(api, "jobs", fieldSelector=f"metadata.name={self._name}")
        self._pods = Watch(api, "pods", labelSelector=f"{JOB_LABEL}={self._name}")
        self._warnings = Watch(api, "events", is_wanted=self._is_news, fieldSelector="type=Warning")
        self._stops = Watch(api, "events", fieldSelector=f"involvedObject.name={self._name},reason=Stopped")
        self._patience = Patience(settings.pending_timeout)
        self._said: set[str] = set()
        self._copies: dict[str, Future[None]] = {}  # of each driver's output, in the order of their starts
        self._deleted_at: dict[str, float] = {}
        self._driverless_since = math.inf

    def follow(self) -> int:
        """Returns the code to exit with."""
        with contextlib.ExitStack() as stack:
            for watch in self._jobs, self._pods, self._warnings, self._stops:
                stack.callback(watch.close)
            self._jobs.wait_until_listed()
            self._pods.wait_until_listed()
            while (code := self._look()) is None:
                time.sleep(timeouts.POD_LOOK)
        return code

    def _look(self) -> int | None:
        job, objects = next(iter(self._jobs.objects()), {"gone": True}), self._pods.objects()
        pods = {one["metadata"]["name"]: self._pod(one) for one in objects}
        first = [pod for pod in pods.values() if pod.index == 0]
        drivers = [pod for pod in first if self._settings.runs_command(pod.failures, pod.disruptions)]
        for pod in drivers:
            if pod.has_started and pod.name not in self._copies:
                self._say(f"pod {pod.name} runs the command, on {pod.node}")
                self._copies[pod.name] = self._copy_output(pod.name)
        for copy in filter(Future.done, self._copies.values()):
            copy.result()
        # While it runs, the driver speaks for its hosts.
        if not (is_running := any(pod.is_running for pod in drivers)):
            for cause, line in by_cause((pod, pod.obstacle) for pod in pods.values()).items():
                self._say_once(line, cause)
        self._report(job, drivers)
        absence = self._absence(job, first)
        if is_running or not all(
            copy.done() or self._is_lost(pods[name]) for name, copy in self._copies.items()
        ):
            return None
        last = pods[list(self._copies)[-1]] if self._copies else None
        ending = self._ending(job, last, was_replaced=len(first) > len(drivers))
        if ending and all(pod.fate for pod in drivers):  # whose news may lag behind the job's
            self._stop(job, ending, last)
            return self._end(ending, last, [pod for pod in pods.values() if pod is not last])
        if verdict := self._patience.verdict(drivers) or absence:
            self._api.delete(f"jobs/{self._name}")
            self._say(f"job {self._name} could not start, and is deleted: {verdict}")
            return 1
        return None

    def _pod(self, one: Object) -> Pod:
        return Pod(one | {"gone": True}) if self._is_lost(pod := Pod(one)) else pod

    def _is_lost(self, pod: Pod) -> bool:
        """On a dead node, a deleted pod runs for ever as far as the API knows, and its log never ends."""
        if not pod.is_deleted or pod.code is not None:
            return False
        seconds = time.monotonic() - self._deleted_at.setdefault(pod.name, time.monotonic())
        return seconds >= pod.grace + timeouts.POD_SILENCE

    def _absence(self, job: Object, first: list[Pod]) -> str:
        """Why to give up on a Job that makes no pod for the driver, or nothing."""
        if _is_suspended(job) or self._pods.trouble or not all(pod.has_ended for pod in first):
            self._driverless_since = math.inf
            return ""
        self._driverless_since = min(self._driverless_since, time.monotonic())
        if (seconds := time.monotonic() - self._driverless_since) < self._settings.pending_timeout:
            return ""
        why = _last_message([one for one in self._warnings.objects() if one.get("reason") == "FailedCreate"])
        return f"after {time_span(seconds)}, Kubernetes has made no pod for the driver" + f": {why}" * bool(
            why
        )

    def _ending(self, job: Object, driver: Pod | None, was_replaced: bool) -> str:
        """Empty while the command may yet run, or run again."""
        if driver and driver.code == 0:
            return "succeeded"
        if _is_deleted(job):
            return "was deleted"
        failure = conditions_of(job).get("FailureTarget", {})
        if failure.get("reason") == "DeadlineExceeded":
            return "reached its time limit"
        if failure or was_replaced or (driver and (driver.is_final or driver.is_held_open)):
            return "failed"
        if driver and driver.could_not_start and not driver.is_deleted:
            return "failed"
        if _is_suspended(job):
            return _DEACTIVATED if self._deactivation() else ""
        return "failed" if driver and self._is_lost(driver) and not self._settings.requeue else ""

    def _deactivation(self) -> str:
        """Kueue leaves the Job suspended for good, and says so only in an event."""
        why = _last_message(self._stops.objects())
        return why if why.startswith("The workload is deactivated") else ""

    def _stop(self, job: Object, ending: str, driver: Pod | None) -> None:
        """Sees to it that the job does not go on after its end has been reported."""
        try:
            if _is_deleted(job) or "FailureTarget" in conditions_of(job):
                return
            if driver and driver.is_held_open:
                self._say(f"deleting job {self._name}, whose pods have a sidecar that would keep them going")
                self._api.delete(f"jobs/{self._name}")
            elif ending == _DEACTIVATED:
                self._say(f"deleting job {self._name}, of which Kueue says: {self._deactivation()}")
                self._api.delete(f"jobs/{self._name}")
            elif not (driver and (driver.is_final or driver.code == 0)):
                # Unlike a deletion, this keeps the logs of the pods that have ended.
                self._api.patch(f"jobs/{self._name}", {"spec": {"activeDeadlineSeconds": 1}})
        except ApiError as error:
            if error.status != 404:
                self._say(f"job {self._name} may go on, so delete it: {error}")

    def _report(self, job: Object, drivers: list[Pod]) -> None:
        if _is_suspended(job) and not (_is_deleted(job) or self._deactivation()):
            queue = job["metadata"].get("labels", {}).get(QUEUE_LABEL)
            why = f"waits for Kueue to admit it from the queue {queue}" if queue else "is suspended"
            again = f" again (after {len(self._copies)} starts)" if self._copies else ""
            self._say_once(f"job {self._name} {why}{again}")
        for pod in drivers:
            if pod.fate and pod.code in (None, *REPLACED):
                self._say_once(f"the driver's pod {pod.name} {pod.fate}")
        for event in self._warnings.objects():
            about, text = event["involvedObject"], _last_message([event])
            kind = f"{about['kind'].lower()} {about['name']} {event.get('reason')}"
            self._say_once(f"{kind}: {text}", kind)
        if trouble := self._pods.trouble:
            self._say_once(f"still trying: {trouble}", f"trouble {trouble.status}")

    def _is_news(self, event: Object) -> bool:
        """The job's first try at a pod may come just before its account is made."""
        return (
            event["involvedObject"].get("name", "").startswith(self._name)
            and event.get("reason") not in _KNOWN_WARNINGS
            and f'serviceaccount "{self._name}" not found' not in event.get("message", "")
        )

    def _end(self, ending: str, driver: Pod | None, others: list[Pod]) -> int:
        code = (driver and driver.code) or {"succeeded": 0, "failed": 1}.get(ending, TERMINATED)
        if code and (not driver or driver.code == TERMINATED):  # and so the cause may be another pod
            for pod in [pod for pod in others if pod.has_ended and pod.code not in REPLACED][:1]:
                self._say(f"pod {pod.name} {pod.fate}{indented([pod.last_words])}")
        if driver and driver.code not in (None, *REPLACED) and not driver.fate.startswith("ended"):
            self._say(f"the driver's pod {driver.name} {driver.fate}")
        self._say(f"job {self._name} {ending}" + f", with code {code}" * bool(code))
        return code

    def _copy_output(self, name: str) -> Future[None]:
        def latest() -> Pod:
            return next(self._pod(one) for one in self._pods.objects() if one["metadata"]["name"] == name)

        def complain(why: str) -> None:
            self._say_once(f"some output of pod {name} may be late or missing: {why}")

        def copy() -> None:
            try:
                for line in output_of(self._api, latest, complain):
                    self._show(line)
                done.set_result(None)
            except BaseException as error:
                done.set_exception(error)

        done = Future[None]()
        threading.Thread(target=copy, daemon=True).start()
        return done

    def _say_once(self, text: str, key: str = "") -> None:
        if (key or text) not in self._said:
            self._said.add(key or text)
            self._say(text)


def _is_suspended(job: Object) -> bool:
    return bool(job.get("spec", {}).get("suspend"))


def _is_deleted(job: Object) -> bool:
    return "gone" in job or "deletionTimestamp" in job["metadata"]


def _last_message(events: list[Object]) -> str:
    """Events have their time in one of two fields, by the API through which they were made."""
    in_order = sorted(events, key=lambda event: event.get("lastTimestamp") or event.get("eventTime") or "")
    return " ".join(in_order[-1].get("message", "").split()) if events else ""
