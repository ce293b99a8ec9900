"""The sampler on vLLM. In this process, pushed tensors reach the model without another hop."""

import asyncio
import logging
import os
import threading
from collections.abc import Collection, Iterator
from typing import Any

import torch
import transformers

import shoal
from shoal.integrations.transformers import stop_tokens
from shoal.integrations.vllm import ChannelTarget
from shoal.rollouts._samplers.sampler import Completion, Request
from shoal.rollouts._samplers.stepping import Plan, SteppingSampler, Token
from shoal.rollouts._samplers.vllm.adapters import adapted, lora_settings
from shoal.rollouts._samplers.vllm.ranks import Ranks
from shoal.rollouts._samplers.vllm_settings import fitted, sampling_settings

_FIXED = {
    "logprobs_mode": "processed_logprobs",  # after the temperature and top-p
    "async_scheduling": False,  # or a step would still be reading the weights when a push lands
    "pipeline_parallel_size": 1,
    "data_parallel_size": 1,
}
# An engine that is only given tokens needs no tokenizer and no encoder. The last would come at every push.
_FALSE_ALARMS = "Chat template warmup failed", "Using None for EOS", "Resetting the encoder cache when"


class VllmSampler(SteppingSampler):
    """Its pushes go to `weights`. In a mesh with a "tp" axis, the ranks along that are one engine.

    Args:
        model: A folder or a hub id.
        adapter: A `peft.LoraConfig`, or the folder of a saved adapter. Pushes then write only that.
        stops: The tokens that end a turn. By default the tokenizer's and the generation config's.
        llm_arguments: For `vllm.LLM`. With `enable_sleep_mode=True`, `rest` puts the engine to sleep.
    """

    __module__ = "shoal.rollouts"

    def __init__(
        self,
        model: str | os.PathLike[str],
        *,
        adapter: Any = None,
        stops: Collection[int] | None = None,
        **llm_arguments: Any,
    ) -> None:
        arguments = _with_own(llm_arguments, size := _tensor_parallel_size())
        super().__init__(rank=int(os.environ["RANK"]) % size if size > 1 else None)
        self._stops = stop_tokens(os.fspath(model)) if stops is None else stops
        self._open: set[str] = set()
        self._sleep = threading.Lock()  # `weights` runs on the main thread
        self._cache_is_asleep = self._weights_are_asleep = False
        _choose_device()
        # vLLM keeps its device and stream by thread, so it starts in the one that steps it.
        self._thread.submit(self._start, os.fspath(model), adapter, arguments).result()
        if self._follows:  # now, since a call that is cancelled may reach only some ranks
            asyncio.get_event_loop().call_soon(self._start_loop)

    async def generate(self, requests: list[Request], cohort: str | None = None) -> list[Completion]:
        return await super().generate([fitted(one, self._config.max_model_len) for one in requests], cohort)

    def weights(self) -> dict[str, Any]:
        """Under the names of the trainer's `named_parameters()`. A sleeping engine wakes only these."""
        with self._sleep:
            if self._weights_are_asleep:
                self._llm.wake_up(tags=["weights"])
                self._weights_are_asleep = False
            return self._target.weights()

    def _start(self, model: str, adapter: Any, arguments: dict[str, Any]) -> None:
        os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"
        import vllm
        from vllm.platforms import current_platform

        _choose_device()
        device, size = current_platform.device_type, arguments["tensor_parallel_size"]
        self._ranks = Ranks(size, "gloo" if device == "cpu" else "cpu:gloo,cuda:nccl") if size > 1 else None
        transformers.logging.disable_progress_bar()  # type: ignore[no-untyped-call]
        like_trainers = transformers.AutoModelForCausalLM.from_pretrained(
            model,
            device_map="meta",
            use_kernels=False,
            trust_remote_code=arguments.get("trust_remote_code", False),
            revision=arguments.get("revision"),
        )
        if adapter is not None:
            like_trainers = adapted(like_trainers, adapter, device)
            arguments = lora_settings(like_trainers) | arguments
        for logger in "vllm.renderers.base", "vllm.v1.engine.core":
            logging.getLogger(logger).addFilter(_matters)
        self._llm: Any = vllm.LLM(model, **arguments)
        self._engine, self._config = self._llm.llm_engine, self._llm.llm_engine.model_config
        self._sleeps = bool(arguments.get("enable_sleep_mode"))
        self._target = ChannelTarget(self._llm, like_trainers, adapter=None if adapter is None else "policy")

    def _check(self, request: Request) -> None:
        super()._check(request)
        self._settings(request)
        size = self._config.get_vocab_size()
        if not 0 <= min(request.prompt) <= max(request.prompt) < size:
            raise ValueError(f"a prompt has a token that is not among the model's {size:,}")

    def _settings(self, request: Request) -> Any:
        from vllm.sampling_params import RequestOutputKind, SamplingParams

        return SamplingParams(
            **sampling_settings(request, self._stops),
            ignore_eos=True,  # only `stops` count
            flat_logprobs=True,
            output_kind=RequestOutputKind.DELTA,
        )

    def _add(self, requests: dict[int, Request], cohort: str | None) -> None:
        self._wake()
        for key, request in requests.items():
            prompt = {"type": "token", "prompt_token_ids": request.prompt, "cache_salt": cohort}
            settings = self._settings(request)
            self._engine.add_request(str(key), prompt, settings, lora_request=self._target.lora_request)
            self._open.add(str(key))

    def _abort(self, keys: list[int]) -> None:
        self._engine.abort_request(names := list(map(str, keys)))
        self._open.difference_update(names)

    def _step(self) -> Iterator[Token]:
        for output in self._engine.step():
            (made,) = output.outputs
            if output.finished:
                self._open.remove(output.request_id)
                if made.finish_reason not in ("stop", "length"):
                    raise shoal.Error(f"vLLM ended a request by '{made.finish_reason}'. Its log may say why")
            for token, log_prob in zip(made.token_ids, made.logprobs.logprobs, strict=True):
                yield Token(int(output.request_id), token, log_prob, token in self._stops)

    def _weights_changed(self) -> None:
        """It empties the prefix cache, and open requests compute theirs again."""
        if torch.cuda.is_initialized():  # type: ignore[no-untyped-call]
            torch.cuda.synchronize()  # the push wrote on another stream
        self._target.pushed(self._pushes())

    def _reset(self) -> None:
        self._abort(list(map(int, self._open)))
        self._engine.reset_prefix_cache()  # which lists blocks as soon as a step is to compute them

    def _rest(self) -> None:
        if self._sleeps and not self._weights_are_asleep:
            self._wake()  # vLLM cannot fall asleep from half awake, as after a push
            with self._sleep:
                self._llm.sleep(level=1)  # which keeps the weights in host memory, since no push may follow
                self._cache_is_asleep = self._weights_are_asleep = True
        if self._ranks:
            self._ranks.wait_for_all()

    def _wake(self) -> None:
        with self._sleep:
            if self._cache_is_asleep:
                self._llm.wake_up()  # without tags, since releases differ in which others they have
                self._cache_is_asleep = self._weights_are_asleep = False

    def _share(self, plan: Plan | None) -> Plan:
        return super()._share(self._ranks.broadcast(plan) if self._ranks else plan)


def _tensor_parallel_size() -> int:
    try:
        shape = shoal.context().shape
    except shoal.Error:  # outside a worker
        return 1
    if "tp" in list(shape)[:-1]:
        raise ValueError(f'an engine\'s ranks are neighbours, so "tp" must be the last axis of {dict(shape)}')
    return shape.get("tp", 1)


def _with_own(arguments: dict[str, Any], size: int) -> dict[str, Any]:
    if (asked := arguments.get("tensor_parallel_size", size)) != size:
        raise ValueError(
            f'for tensor_parallel_size={asked}, spawn the sampler as {{"dp": engines, "tp": {asked}}} '
            'and call pool("dp")'
        )
    own = _FIXED | {
        "tensor_parallel_size": size,
        "distributed_executor_backend": "external_launcher" if size > 1 else "uni",
    }
    for name, value in own.items():
        if arguments.get(name, value) != value:
            raise ValueError(f"a VllmSampler needs {name}={value!r}, not {arguments[name]!r}. Leave it out")
    return {"skip_tokenizer_init": True, "generation_config": "vllm"} | arguments | own


def _matters(record: logging.LogRecord) -> bool:
    return not str(record.msg).startswith(_FALSE_ALARMS)


def _choose_device() -> None:
    if torch.cuda.is_available():
        torch.cuda.set_device(int(os.environ.get("LOCAL_RANK", "0")))
