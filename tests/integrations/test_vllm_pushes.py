"""The trainer's side and the workers', with small models in place of vLLM's."""

import asyncio
import contextlib
import http.server
import json
import multiprocessing
import os
import socket
import subprocess
import sys
import threading
import time
import types
from unittest import mock

import numpy as np
import pytest
import testbed
import torch
from scripting import script_of
from vllm_models import on_ranks

import shoal
from shoal import weights
from shoal.integrations import _vllm_plugin
from shoal.integrations.vllm import ChannelTarget, Engines, WorkerExtension, _http, _layers, connect
from shoal.integrations.vllm._clients import client_for
from shoal.integrations.vllm._load_plan import plan_loads


class Model(torch.nn.Module):
    """A layer for each loader, which is given that layer's weight and the checkpoint's."""

    def __init__(self, **loaders):
        super().__init__()
        self.loaders = loaders
        for name in loaders:
            self.add_module(name, torch.nn.Linear(2, 2, bias=False).requires_grad_(False))

    def load_weights(self, pairs):
        for name, tensor in pairs:
            self.loaders[name](getattr(self, name).weight, tensor)


def lower_rows_transposed(weight, tensor):
    weight.data.copy_(tensor[2:].T.contiguous())


def negated(weight, tensor):
    weight.data.copy_(-tensor[:2])


def specs(*names, dtype=torch.float32):
    return dict.fromkeys(names, (dtype, (4, 2)))


class Engine(WorkerExtension):
    """Has one worker."""

    device = torch.device("cpu")

    def __init__(self):
        self.model, self.before_call = Model(plain=lower_rows_transposed, odd=negated), lambda method: None
        self.model_runner = types.SimpleNamespace(execute_model=None)
        self.model_config = types.SimpleNamespace(enable_sleep_mode=False)
        parallel = {"enable_expert_parallel": False, "worker_cls": ""}
        self.vllm_config = types.SimpleNamespace(parallel_config=types.SimpleNamespace(**parallel))

    def __call__(self, method, args):
        self.before_call(method)
        return [getattr(self, method)(*args)]

    def get_model(self):
        return self.model

    def has(self, tensors):
        plain, odd = (torch.as_tensor(tensors[name]) for name in ("plain", "odd"))
        return torch.equal(self.model.plain.weight, plain[2:].T) and torch.equal(
            self.model.odd.weight, -odd[:2]
        )


@pytest.fixture(autouse=True)
def _without_vllm(monkeypatch):
    def as_loaded(layer):
        for name, one in layer._parameters.items():
            if one is not None:
                yield layer._parameters, name, torch.nn.Parameter(one.to("meta"), requires_grad=False), True

    for name, members in {
        "vllm": {"exceptions": types.SimpleNamespace(GracefulHTTPError=LookupError)},
        "vllm.config": {"set_current_vllm_config": contextlib.nullcontext},
    }.items():
        monkeypatch.setitem(sys.modules, name, types.SimpleNamespace(**members))
    monkeypatch.setattr(_layers, "require_reload", bool)
    monkeypatch.setattr(_layers, "as_loaded", as_loaded)
    monkeypatch.setattr(_layers, "needing_weights", lambda model: set(model.modules()))
    monkeypatch.setattr(_layers, "reload", lambda model, _, __, tensors: model.load_weights(tensors or ()))


def test_only_plain_copies_are_written_in_place():
    def changed_afterwards(weight, tensor):
        weight.data.copy_(tensor[:2])
        weight.data.copy_(weight.exp())

    def through_a_buffer(weight, tensor):
        weight.data.copy_(torch.empty(4, 2).copy_(tensor)[:2])

    def kept(weight, tensor):
        model.cached = tensor

    def padded(weight, tensor):
        weight[:1].data.copy_(tensor[3:])
        weight[1:].data.fill_(0)

    def masked(weight, tensor):
        weight.data.copy_(tensor[:2])
        weight[1:].data.zero_()

    odd = {"a": negated, "b": changed_afterwards, "c": through_a_buffer, "d": kept, "e": masked}
    model = Model(plain=lower_rows_transposed, padded=padded, unused=lambda *_: None, **odd)
    before = {name: (one, one.clone()) for name, one in model.named_parameters()}
    plan = plan_loads(model, specs(*model.loaders))

    boxes = {name: [(one.offset, one.tensor.shape) for one in some] for name, some in plan.in_place.items()}
    assert boxes == {"plain": [((2, 0), (2, 2))], "padded": [((3, 0), (1, 2))]}
    assert (plan.reloaded, plan.layers) == (list(odd), [model.a, model.b, model.c, model.e])
    assert [(part.data_ptr(), value) for part, value in plan.padding] == [
        (model.padded.weight[1].data_ptr(), 0)
    ]
    assert plan.missing == ["unused.weight", "d.weight"]
    assert not hasattr(model, "cached")
    for name, one in model.named_parameters():
        assert one is before[name][0]
        assert torch.equal(one, before[name][1])


def test_floats_are_not_cast_into_a_quantized_checkpoints_layer():
    model = Model(plain=lower_rows_transposed).to(torch.float8_e4m3fn)
    with pytest.raises(shoal.Error, match=r"'plain' is torch\.float32.*quantized"):
        plan_loads(model, specs("plain"))
    assert plan_loads(model, specs("plain", dtype=torch.float8_e4m3fn)).in_place


@pytest.fixture
def trainer():
    model = torch.nn.ParameterDict({name: torch.randn(4, 2) for name in ("plain", "odd")})
    model._weight_conversions = []
    model.config = None
    return model.requires_grad_(False)


def test_a_push_reaches_an_engine_that_has_restarted(trainer):
    running = [Engine(), Engine()]
    with connect(trainer, running[0], lambda method, args: running[1](method, args)) as engines:
        assert engines.push().bytes_moved == 2 * (16 + 32)  # half of one tensor, and all of the other
        running[1] = Engine()
        trainer["plain"].add_(1)
        assert engines.push().version == 2
        with pytest.raises(ValueError, match="versions must rise"):
            engines.push(version=2)
    assert all(engine.has(trainer) for engine in running)


def test_a_loader_that_reads_elements_gets_every_tensor_whole(trainer):
    engine = Engine()
    engine.model.loaders["odd"] = lambda weight, tensor: tensor.isfinite().all() and negated(weight, tensor)
    with connect(trainer, engine) as engines:
        assert engines.push().bytes_moved == 32 + 32
    assert engine.has(trainer)


def test_a_loader_that_fails_is_named_and_its_engine_refuses_steps(trainer):
    def fail(weight, tensor):
        raise MemoryError("no room")

    good, bad = Engine(), Engine()
    with connect(trainer, good, bad) as engines:
        bad.model.loaders["odd"] = fail
        with pytest.raises(shoal.Error, match=r"(?s)worker 0 of vLLM engine 1 failed.*no room"):
            engines.push()
        with pytest.raises(weights.Incomplete):
            bad.model_runner.execute_model(types.SimpleNamespace(total_num_scheduled_tokens=1))
        bad.model.loaders["odd"] = negated
        assert engines.push().version == 2
    assert bad.has(trainer)
    assert bad.model_runner.execute_model is None


def test_bad_arguments_are_named(trainer):
    for engines, options, message in [
        ([], {}, "at least one engine"),
        (["host:8000"], {}, "like http://host:8000"),
        ([["http://host:8000"]], {}, "not a list"),
        ([Engine()], {"adapter": "policy"}, "needs a PEFT model"),
    ]:
        with pytest.raises((TypeError, ValueError), match=message):
            connect(trainer, *engines, **options)
    trainer.peft_config = {"default": object()}
    with pytest.raises(ValueError, match="give adapter="):
        connect(trainer, Engine())


TENSORS = {name: np.arange(8, dtype="float32").reshape(4, 2) for name in ("plain", "odd")}


@pytest.fixture
def connected():
    first, second = Engine(), Engine()
    with weights.Sender(TENSORS) as sender:
        engines = Engines(first, second)
        engines.connect(sender)
        yield engines, sender, second


def test_a_call_that_raises_ends_the_push_and_asks_for_a_new_connection(connected):
    def fail(method):
        if method == "shoal_receive":
            raise ConnectionError("no way there")

    engines, sender, engine = connected
    engine.before_call = fail
    with pytest.raises(shoal.Error, match=r"engine 1 failed.*no way there"):
        engines.push(sender, timeout=None)
    engine.before_call = lambda method: None
    with pytest.raises(shoal.Error, match=r"call connect\(\)"):
        engines.push(sender, timeout=None)
    engines.connect(sender)
    engines.push(sender)
    assert engine.has(TENSORS)


@pytest.mark.parametrize("hanging", ["shoal_status", "shoal_receive"])
def test_a_call_that_hangs_does_not_keep_the_trainer_from_exiting(connected, hanging):
    engines, sender, engine = connected
    before, released = set(threading.enumerate()), threading.Event()
    engine.before_call = lambda method: method == hanging and released.wait()
    try:
        with pytest.raises(shoal.Error, match="waited"):
            engines.push(sender, timeout=0.3)
        assert {thread.daemon for thread in set(threading.enumerate()) - before} == {True}
        with pytest.raises(shoal.Error, match=r"call connect\(\)"):
            engines.push(sender, timeout=None)
    finally:
        released.set()


def test_a_push_that_leaves_out_a_torn_layer_does_not_mend_it():
    engines = Engines(engine := Engine())
    with weights.Sender(TENSORS) as sender, weights.Sender({"plain": TENSORS["plain"]}) as partial:
        engines.connect(sender)
        engine.model.loaders["odd"] = lambda *_: 1 / 0
        with pytest.raises(shoal.Error, match="ZeroDivisionError"):
            engines.push(sender)
        engines.connect(partial)
        with pytest.raises(shoal.Error, match=r"left 'odd' half written"):
            engines.push(partial)
    with pytest.raises(weights.Incomplete):
        engine.model_runner.execute_model(types.SimpleNamespace(total_num_scheduled_tokens=1))


def fused(engine, **rows):
    """Gives it one layer, of which each name fills a row."""

    def load_weights(pairs):
        for name, tensor in pairs:
            engine.model.qk.weight.data[rows[name]].copy_(tensor[0])

    engine.model = Model(qk=None)
    engine.model.load_weights = load_weights
    return engine


def push_of(engines, *names):
    with weights.Sender(dict.fromkeys(names, TENSORS["plain"])) as sender:
        engines.connect(sender)
        engines.push(sender)


@pytest.mark.parametrize("rest", [["k"], ["q", "k"], ["q", "key"]])
def test_a_part_of_a_fused_parameter_does_not_mend_the_rest(rest):
    engines = Engines(engine := fused(Engine(), q=0, k=1, key=1))
    with mock.patch.object(_layers, "reload", side_effect=MemoryError), pytest.raises(shoal.Error):
        push_of(engines, "q", "k")
    with pytest.raises(shoal.Error, match="left 'k' half written"):
        push_of(engines, "q")
    with pytest.raises(weights.Incomplete):
        engine.model_runner.execute_model(types.SimpleNamespace(total_num_scheduled_tokens=1))
    push_of(engines, *rest)
    assert engine.model_runner.execute_model is None


def test_a_part_of_a_reloaded_layer_is_refused():
    engines = Engines(engine := fused(Engine(), q=0, k=1))
    push_of(engines, "q")
    engine.model.double()  # which no push casts to, so it is reloaded
    with pytest.raises(shoal.Error, match=r"lacks some or all of the engine's 'qk\.weight'"):
        push_of(engines, "q")
    push_of(engines, "q", "k")


def test_an_expert_may_be_padded_but_not_lack_a_tensor():
    places = {f"{kind}{one}": (one, at) for one in (0, 1) for kind, at in [("gate", 0), ("up", 5)]}

    def load_weights(pairs):
        for name, tensor in pairs:
            expert, start = places[name]
            model.weight.data[expert, start : start + 4].copy_(tensor)

    model = torch.nn.ParameterDict({"weight": torch.zeros(2, 10, 2).double()})
    model.load_weights = load_weights
    assert plan_loads(model, specs(*places)).partial == []
    for names in ["gate0", "up0"], ["gate0", "gate1"], ["gate0", "up0", "up1"]:
        assert plan_loads(model, specs(*names)).partial == ["weight"]


def test_a_channels_target_loads_a_second_channels_first_version(trainer):
    engine, llm = Engine(), mock.Mock()
    engine.model_config.dtype = torch.float32
    llm.llm_engine.model_executor.driver_worker = engine
    target = ChannelTarget(llm, trainer)
    for value in 1, 2:
        target.weights()["odd"].fill_(value)
        target.pushed(1)
        assert engine.model.odd.weight.eq(-value).all()
        assert llm.reset_prefix_cache.call_count == value


class AsyncLLM:
    """Notes its steps. Each of its replicas' cores has a list of workers."""

    def __init__(self):
        self.engine_core, self.core_engines = self, [[Engine()]]
        self.paused = self.refuses = False
        self.output_processor, self.vllm_config = mock.Mock(), mock.Mock()
        self.steps, self.before = [], lambda step: None

    def note(self, step):
        self.steps.append(step)
        self.before(step)

    async def _call_utility_async(self, method, *args, engine):
        if method == "shoal_refuse_requests":
            (self.refuses,) = args
            return None
        method, _, args, _ = args
        self.note(method)
        replies = await asyncio.gather(*(asyncio.to_thread(worker, method, args) for worker in engine))
        return [reply for (reply,) in replies]

    async def is_paused(self):
        return self.paused

    async def pause_generation(self, **_):
        self.note("pause")
        self.paused = True

    async def resume_generation(self):
        self.note("resume")
        self.paused = False

    async def reset_prefix_cache(self, **_):
        self.note("reset")
        return True

    async def update_weight_version(self, version):
        self.note(f"version {version}")


class Server(http.server.ThreadingHTTPServer):
    """vLLM's development routes, in front of an engine. Only those under /v1 ask for the key."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.engine, self.has_plugin = AsyncLLM(), True
        self.workers = self.engine.core_engines[0]
        self.routes, self.before = [], lambda route: None

    def answer(self, route, body, key):
        self.routes.append(route)
        if refusal := self.before(route):
            return refusal, {}
        if route.startswith("/v1"):
            return (200, {"data": []}) if key == "Bearer sesame" else (401, {})
        if not self.has_plugin:
            return 200, {"results": self.workers[0](**body)}
        try:
            return 200, {"results": asyncio.run(_vllm_plugin._with_shoals_calls(None)(self.engine, **body))}
        except RuntimeError as error:
            return 500, str(error)


class Handler(http.server.BaseHTTPRequestHandler):
    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"] or 0)) or "{}")
        status, answer = self.server.answer(self.path.partition("?")[0], body, self.headers["Authorization"])
        self.send_response(status)
        self.send_header("Location", "/elsewhere")
        self.end_headers()
        self.wfile.write(json.dumps(answer).encode())

    do_GET = do_POST


@pytest.fixture
def server():
    with Server() as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield server
        server.shutdown()


def test_a_servers_cache_is_emptied_between_the_load_and_the_resume(server, trainer):
    with connect(trainer, server.url + "/v1/") as engines:
        engines.push()
        with pytest.raises(ValueError, match="start at 1"):
            engines.push(version=0)
    steps = [step for step in server.engine.steps if step not in ("shoal_status", "shoal_hold")]
    assert steps[-5:] == ["pause", "shoal_receive", "reset", "version 1", "resume"]
    assert server.workers[0].has(trainer)


def test_every_replica_of_a_server_gets_a_push(server, trainer):
    server.engine.core_engines.append([other := Engine()])
    with connect(trainer, server.url) as engines:
        assert engines.push().bytes_moved == 2 * (16 + 32)
    assert server.workers[0].has(trainer)
    assert other.has(trainer)


def test_servers_that_cannot_take_a_push_are_named(server, trainer):
    server.has_plugin = False
    with pytest.raises(shoal.Error, match=f"{server.url}.*has not loaded Shoal's plugin"):
        connect(trainer, server.url)
    server.before = lambda route: 302
    with pytest.raises(shoal.Error, match="gave 302"):
        connect(trainer, server.url)
    assert "/elsewhere" not in server.routes
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        with pytest.raises(shoal.Error, match="cannot reach it"):
            connect(trainer, f"http://127.0.0.1:{closed.getsockname()[1]}")


def test_a_port_that_drops_packets_is_named(trainer, monkeypatch):
    monkeypatch.setattr(_http, "_CONNECT_TIMEOUT", 0.1)
    with (
        socket.create_server(("127.0.0.1", 0), backlog=0) as full,
        socket.create_connection(full.getsockname()),
    ):
        url = f"http://127.0.0.1:{full.getsockname()[1]}"
        with pytest.raises(shoal.Error, match=rf"{url}.*cannot reach it \(timed out"):
            connect(trainer, url)


@pytest.mark.slow
def test_a_call_ends_when_the_servers_host_is_lost():
    def program():
        from shoal.integrations.vllm import _http

        def lose_host():
            with listener.accept()[0] as client:
                client.recv(4096)
                subprocess.run(["ip", "link", "set", "lo", "down"], check=True)
                threading.Event().wait()

        subprocess.run(["ip", "link", "set", "lo", "up"], check=True)
        _http._KEEPALIVE = dict.fromkeys(_http._KEEPALIVE, 1)
        listener = socket.create_server(("127.0.0.1", 8000))
        threading.Thread(target=lose_host, daemon=True).start()
        with pytest.raises(OSError, match=r"timed out|unreachable"):
            _http.request("http://127.0.0.1:8000", "/is_paused")

    testbed.need()
    subprocess.run(["unshare", "--net", sys.executable, "-c", script_of(program)], check=True, timeout=60)


def test_a_key_is_tried_before_a_push_and_is_never_quoted(server, trainer, monkeypatch):
    client = client_for(server.url, 0)
    monkeypatch.setenv("VLLM_API_KEY", "sesame\n")
    client.connected("policy")
    for key in "wrong-secret", "two-line\nsecret":
        monkeypatch.setenv("VLLM_API_KEY", key)
        with pytest.raises(shoal.Error, match="VLLM_API_KEY") as caught:
            client.connected("policy")
        assert "secret" not in str(caught.value)
    with pytest.raises(ValueError, match="no user or password") as caught:
        connect(trainer, server.url.replace("//", "//me:secret@"))
    assert "secret" not in str(caught.value)


def test_a_server_has_resumed_when_a_push_times_out(server, trainer):
    hanging, released = Engine(), threading.Event()
    with connect(trainer, server.url, hanging) as engines:
        hanging.before_call = lambda method: method == "shoal_receive" and released.wait()
        server.engine.before = lambda step: time.sleep(0.1) if step == "resume" else None
        try:
            with pytest.raises(shoal.Error, match="waited"):
                engines.push(timeout=0.6)
            assert "pause" in server.engine.steps
            assert not server.engine.paused
        finally:
            released.set()


def test_a_server_resumes_when_a_trainer_on_its_host_dies_before_it_sends(server):
    def train(rank):
        engines, sender = Engines(server.url), weights.Sender(TENSORS)
        engines.connect(sender)
        sender.send = lambda **_: paused.wait() and os._exit(3)
        engines.push(sender)

    paused, resumed = (multiprocessing.Event() for _ in range(2))
    server.engine.before = lambda step: {"pause": paused.set, "resume": resumed.set}.get(step, bool)()
    assert on_ranks(1, train) == [3]
    assert resumed.wait(20)
    assert not server.engine.refuses


def test_workers_with_different_versions_do_not_serve(server):
    def drop(timeout):
        list(target.whole.tensors(timeout=timeout))
        raise MemoryError("no room")

    server.workers.append(Engine())
    with weights.Sender(TENSORS) as sender:
        engines = Engines(server.url)
        engines.connect(sender)
        (target,) = server.workers[1]._shoal_targets.values()
        target._whole_tensors = lambda timeout: (pair for _ in [0] for pair in drop(timeout))
        with pytest.raises(shoal.Error, match=r"(?s)worker 1.*no room"):
            engines.push(sender)
        assert [worker.has(TENSORS) for worker in server.workers] == [True, False]
        assert (server.engine.paused, server.engine.refuses) == (True, True)
        del target._whole_tensors
        engines.push(sender)
    assert all(worker.has(TENSORS) for worker in server.workers)
    assert (server.engine.paused, server.engine.refuses) == (False, False)


def test_ranks_that_gather_in_a_generator_outlast_a_failed_push(server):
    def gathered():
        for name, tensor in TENSORS.items():
            torch.distributed.all_reduce(half := torch.as_tensor(tensor) / 2)
            yield name, half

    def train(rank):
        with connect(gathered, server.url, group=torch.distributed.group.WORLD) as engines:
            if rank:
                engines._senders[0].send = mock.Mock(side_effect=MemoryError("no room"))
            with pytest.raises((MemoryError, shoal.Error), match="no room"):
                engines.push()
            assert engines.push().bytes_moved == 16 + 32

    assert on_ranks(2, train) == [0, 0]
    assert server.workers[0].has(TENSORS)


def test_ddps_ranks_push_together_and_fail_together(server, trainer):
    def train(rank):
        model = torch.nn.parallel.DistributedDataParallel(trainer.requires_grad_())
        group = torch.distributed.group.WORLD
        with pytest.raises((TypeError, shoal.Error), match="not a list"):
            connect(model, [server.url] if rank else server.url, group=group)
        with connect(model, *[server.url][:rank], group=group) as engines:
            with pytest.raises(shoal.Error, match=r"gave 500.*cannot pause"):
                engines.push()
            assert engines.push().bytes_moved == 16 + 32

    def fail_once(step):
        if step == "pause" and server.engine.steps.count(step) == 1:
            raise RuntimeError("cannot pause")

    server.engine.before = fail_once
    assert on_ranks(2, train) == [0, 0]
    assert server.workers[0].has(trainer)
    assert not server.engine.paused


def test_the_plugin_may_be_loaded_twice(monkeypatch):
    factory = mock.Mock()
    register_engine = factory.WeightTransferEngineFactory.register_engine
    register_engine.side_effect = [None, ValueError("already registered")]
    monkeypatch.setitem(sys.modules, "vllm.distributed.weight_transfer.factory", factory)
    monkeypatch.setitem(sys.modules, "vllm.v1.engine.core", factory)
    monkeypatch.setitem(sys.modules, "vllm.v1.engine.async_llm", factory)
    factory.AsyncLLM.collective_rpc = stock = mock.AsyncMock()
    _vllm_plugin.register()
    _vllm_plugin.register()
    assert factory.AsyncLLM.collective_rpc.__wrapped__ is stock
    asyncio.run(factory.AsyncLLM.collective_rpc("engine", method="other", args=(1,)))
    stock.assert_awaited_once_with("engine", "other", None, (1,), None)
    assert register_engine.call_count == 2


def test_the_plugin_imports_nothing_and_passes_over_an_old_vllm():
    def program():
        from shoal.integrations._vllm_plugin import register

        sys.modules["vllm"] = types.ModuleType("vllm")
        register()
        assert not {"torch", "shoal._core", "shoal.weights"} & sys.modules.keys()

    subprocess.run([sys.executable, "-c", script_of(program)], check=True)
