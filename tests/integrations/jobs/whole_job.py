"""A framework's own training command on test hosts, with the CPU in place of its GPUs."""

import contextlib
import dataclasses
import os
import re
import shutil
import signal
import subprocess
import time
from pathlib import Path

import frameworks
import huggingface_hub
import testbed
import vllm_hosts
from jobs import notes
from ray_cluster import RayCluster

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
STAND_INS = Path(__file__).with_name("stand_ins")
PROMPTS = [f"Name a thing that is {word}." for word in "red blue old new tall soft loud cold".split()]  # noqa: SIM905


@dataclasses.dataclass(frozen=True)
class Figures:
    """As the framework logged them, for each step."""

    losses: list[float]
    sync_seconds: list[float]


class Job(RayCluster):
    """Its output, its witnesses' notes and Ray's logs are left in `folder`.

    With SHOAL_TINY_MODEL set, the model is a random one of two layers, for debugging.

    Args:
        layers: For `frameworks.python_with`.
        packages: Those in which CUDA is read as the CPU.
        site: Modules that every process imports first, for stand-ins of the framework's own.
        paths: Folders for PYTHONPATH.
        dtype: The engines', in which their weights are compared with the trainer's.
        megabits: The speed of every link, if it is to have one.
    """

    def __init__(
        self,
        folder,
        layers,
        packages,
        *,
        hosts=2,
        site=(),
        paths=(),
        dtype="bfloat16",
        megabits=0,
        **variables,
    ):
        testbed.need()
        super().__init__(hosts, frameworks.python_with(*layers))
        self.folder, self._paths, self._megabits = Path(folder), [STAND_INS, *paths], megabits
        self.folder.mkdir(parents=True, exist_ok=True)
        self.model, self.driver = _model(self.folder), None
        self.variables = {
            "JOB_PACKAGES": " ".join(packages),
            "JOB_SITE": " ".join(site),
            "JOB_NOTES": self.folder,
            "JOB_DTYPE": dtype,
            "GLOO_SOCKET_IFNAME": "eth0",
            "PYTHONUNBUFFERED": 1,
            "PYTHONDONTWRITEBYTECODE": None,
            "RAY_DEDUP_LOGS": 0,
            "RAY_memory_monitor_refresh_ms": 0,  # test hosts share one memory
            "RAY_worker_register_timeout_seconds": 600,
            "TOKENIZERS_PARALLELISM": "false",
            "WANDB_MODE": "disabled",
            **variables,
        }

    def __enter__(self):
        super().__enter__()
        self.callback(self._keep_logs)
        if self._megabits:
            self.bed.shape(self._megabits)
        return self

    def on(self, machine, **variables):
        for_vllm = vllm_hosts.variables(self.home, machine, paths=self._paths)
        return super().on(machine, **for_vllm | self.variables | variables)

    def start_ray(self, gpus, cpus=16):
        """`gpus` has a number for each host, which Ray only counts."""
        for machine, count in zip(self.nodes, gpus, strict=True):
            self.start(machine, cpus=cpus, gpus=count)

    def launch(self, *arguments, watched=False, **variables):
        """Starts Python with these arguments on the first host. Watched, it runs under `shoal watch`."""
        watch = [self.python, "-m", "shoal", "watch", "--"] if watched else []
        command = [*self.on(self.nodes[0], **variables), *watch, self.python, *map(str, arguments)]
        with (self.folder / "output").open("w") as log:  # not a pipe, which a stray worker would keep open
            self.driver = subprocess.Popen(
                command, cwd=self.folder, stdin=subprocess.DEVNULL, stdout=log, stderr=log
            )
        self.callback(self.driver.wait)
        self.callback(self.driver.kill)

    @property
    def output(self):
        text = (self.folder / "output").read_text(errors="replace")
        return re.sub(r"\x1b\[[0-9;]*m", "", text)

    def wait(self):
        """For the driver to succeed. Returns its output."""
        assert self.driver.wait() == 0, self.output[-20_000:]
        return self.output

    def wait_for(self, pattern, count=1):
        """Returns the pattern's matches in the output, once there are that many."""
        while True:
            has_ended = self.driver.poll() is not None
            if len(found := re.findall(pattern, self.output)) >= count:
                return found
            assert not has_ended, f"the job ended before {pattern!r}:\n{self.output[-20_000:]}"
            time.sleep(0.2)

    def wait_for_engines(self, steps):
        """Until every engine that has sampled has done so from that many new versions."""
        while min(map(len, notes.read(self.folder, "engine").values()), default=0) <= steps:
            assert self.driver.poll() is None, f"the job ended early:\n{self.output[-20_000:]}"
            time.sleep(0.2)

    def hosts_of(self, role):
        """Of "trainer" or "engine": the host's name by each pid that has stepped or sampled."""
        return {pid: some[0]["host"] for pid, some in notes.read(self.folder, role).items()}

    def kill(self, role, number=signal.SIGSEGV):
        """The last process of that role. Returns its pid and host."""
        pid, host = self.hosts_of(role).popitem()
        os.kill(pid, number)
        return pid, host

    def trained(self):
        """The hashes of the trainer's tensors after each optimizer step."""
        by_step = zip(*notes.read(self.folder, "trainer").values(), strict=False)
        return [notes.joined(ranks) for ranks in by_step]

    def check_weights(self, steps, *, engines=1):
        """After each of those steps, every engine sampled from just what the trainer then had.

        The job must run one step more, to sample from the last.
        """
        trained = self.trained()[:steps]
        assert len({str(sorted(one.items())) for one in trained}) == steps, (
            "the trainer's weights must change"
        )
        sampled = notes.read(self.folder, "engine")
        assert len(sampled) == engines
        for pid, (_, *later) in sampled.items():
            assert len(later) >= steps, f"engine {pid} sampled from {len(later)} new versions"
            for step, (expected, note) in enumerate(zip(trained, later, strict=False), 1):
                differing = sorted({name for name, _ in notes.joined([note]).items() ^ expected.items()})
                assert not differing, f"after step {step}, engine {pid} differs in {differing}"

    def _with_own_copies(self):
        """Of logs too. Ray would show each line once for every node that can read it."""
        (own := self.folder / f"ray-{len(list(self.folder.glob('ray-*'))) + 2}").mkdir()
        script, logs = 'mount --bind "$0" "$1" && shift && exec "$@"', self.home / "ray/session_latest/logs"
        return [*super()._with_own_copies(), "sh", "-c", script, own, logs]

    def _keep_logs(self):
        with contextlib.suppress(OSError):
            shutil.copytree(self.home / "ray/session_latest/logs", self.folder / "ray", dirs_exist_ok=True)


def _model(folder):
    real = huggingface_hub.snapshot_download(MODEL, allow_patterns=["*.json", "*.txt", "model.safetensors"])
    if not os.environ.get("SHOAL_TINY_MODEL"):
        return real
    from vllm_models import llama

    shutil.copytree(
        real, folder / "model", ignore=shutil.ignore_patterns("*.safetensors"), dirs_exist_ok=True
    )
    sizes = {"vocab_size": 49152, "max_position_embeddings": 2048, "initializer_range": 0.02}
    llama(0, **sizes, tie_word_embeddings=True, eos_token_id=2).bfloat16().save_pretrained(folder / "model")
    return str(folder / "model")
