"""One FSDP2 rank, which trains in float32. The first prints what was measured."""

import itertools
import json
import sys
import time
from collections.abc import Callable

import torch
import torch.distributed as dist
import transformers
import vllm_requests
from vllm_models import sharded

from benchmarks.vllm import peer
from shoal.integrations import vllm

PROMPT = "The capital of France is"
STREAMED = 16


@torch.no_grad()
def scale(model: torch.nn.Module, factor: float) -> None:
    """By a power of two, which can be undone exactly."""
    for parameter in model.parameters():
        parameter.mul_(factor)


def main(folder: str, url: str, pid: int, pushes: int) -> None:
    dist.init_process_group("gloo")
    is_first = dist.get_rank() == 0
    transformers.logging.disable_progress_bar()
    model = sharded(transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32))
    vllm_requests.wait_until_up(url, pid)

    def said() -> list[float] | None:
        return vllm_requests.log_probs(url, PROMPT, 4) if is_first else None

    def timed(push: Callable[[], object]) -> tuple[list[float], bool]:
        """The last push undoes the first."""
        scale(model, 0.5)
        push()
        changed, seconds = said(), []
        scale(model, 2)
        for _ in range(pushes):
            dist.barrier()
            began = time.perf_counter()
            push()
            seconds.append(time.perf_counter() - began)
        return seconds, said() == fresh != changed

    fresh = said()
    measured = {"size": 2 * sum(parameter.numel() for parameter in model.parameters())}
    with vllm.connect(model, url) as engines:
        measured["shoal"], measured["is_equal"] = timed(engines.push)
        stream = vllm_requests.stream(url, PROMPT, STREAMED) if is_first else iter(())
        tokens = list(itertools.islice(stream, 2))
        engines.push()
        measured["has_survived"] = len([*tokens, *stream]) == STREAMED
        if is_first:
            status = vllm_requests.ask(url, "/collective_rpc", {"method": "received"})
            measured["received"] = list(map(int, status["results"]))
    measured["peer"], is_right = timed(peer.Trainer(model, url).push)
    if is_first:
        assert is_right, "the peer did not load the weights"
        print(json.dumps(measured))
    dist.destroy_process_group()


if __name__ == "__main__":
    main(sys.argv[1], sys.argv[2], *map(int, sys.argv[3:]))
