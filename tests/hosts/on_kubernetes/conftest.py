import json

import pytest
from kubernetes_cluster import KubernetesCluster
from prelude import start
from scripting import script_of


@pytest.fixture(scope="session")
def shared_kubernetes():
    with KubernetesCluster() as kubernetes:
        yield kubernetes


@pytest.fixture
def kubernetes(shared_kubernetes):
    yield shared_kubernetes
    shared_kubernetes.clear()


@pytest.fixture
def submit(kubernetes, tmp_path):
    """Runs a command in `tmp_path`, which stands for a shared volume. `pod` adds to the pods' spec."""

    def submit(*arguments, grace=3, notes=(), pod=(), container=(), **options):
        own = {"image": "shoal:test", "workingDir": str(tmp_path), **dict(container)}
        spec = {"terminationGracePeriodSeconds": grace, "containers": [own], **dict(pod)}
        template = tmp_path / "pod.json"
        template.write_text(json.dumps({"metadata": {"annotations": dict(notes)}, "spec": spec}))
        return kubernetes.submit("--pod-template", template, *arguments, **options)

    return submit


@pytest.fixture
def job(submit):
    """Submits a function's body as a script, whose `cluster` is started with `options`."""

    def job(program, *arguments, grace=3, options=(), **more):
        options = {"grace": grace} | dict(options)

        def begin():
            start(**options)

        return submit(*arguments, "--", "python", "-c", script_of(begin, program), grace=grace, **more)

    return job
