"""Runs the same cases on one kind of group: `verl_groups.py ray|shoal RESULT_FILE`."""

import asyncio
import functools
import json
import os
import sys
from pathlib import Path

import numpy as np
import ray
import torch
from tensordict import TensorDictBase
from verl import DataProto
from verl.protocol import DataProtoFuture
from verl.single_controller.ray import base
from verl.single_controller.ray.base import RayClassWithInitArgs, RayResourcePool, RayWorkerGroup
from verl.utils import tensordict_utils
from verl_errors import raised
from verl_workers import Gate, Model


def plain(value):
    if isinstance(value, DataProto):
        return ["DataProto", plain(value.batch), plain(value.non_tensor_batch), plain(value.meta_info)]
    if isinstance(value, TensorDictBase):
        return ["TensorDict", list(value.batch_size), {key: plain(value[key]) for key in value.keys()}]  # noqa: SIM118
    if isinstance(value, torch.Tensor) and value.is_nested:
        return ["jagged", plain(value.unbind())]
    if isinstance(value, torch.Tensor | np.ndarray):
        return [str(value.dtype), value.tolist()]
    if isinstance(value, dict):
        return {key: plain(one) for key, one in value.items()}
    return [plain(one) for one in value] if isinstance(value, list | tuple) else value


def proto(rows=6, width=2, **meta):
    tensors = {"x": torch.arange(rows * width).view(rows, width), "half": torch.arange(rows).bfloat16()}
    texts = np.array([{"text": str(row)} for row in range(rows)], dtype=object)
    return DataProto.from_dict(tensors, {"texts": texts, "ids": np.arange(rows)}, {"step": 1, **meta})


def table():
    jagged = torch.nested.nested_tensor([torch.arange(row + 1) for row in range(6)], layout=torch.jagged)
    columns = {"x": torch.arange(6.0), "tokens": jagged, "texts": list("abcdef")}
    return tensordict_utils.get_tensordict(columns, {"temperature": 0.5})


def on_pool(kind, size, cls, **options):
    return kind(RayResourcePool([size], use_gpu=False, max_colocate_count=1), cls, **options)


def role(cls, *args, **kwargs):
    return RayClassWithInitArgs(ray.remote(cls), *args, **kwargs)


def dispatch_cases(group):
    yield "one to all", [group.one_to_all(), group.one_to_all([1, 2, 3], method="m")]
    yield "one to all, a batch", group.one_to_all(proto())
    yield "one to all, later", ray.get(group.one_to_all_later("v"))
    yield "all to all", [group.all_to_all([1, 2, 3], second=[4, 5, 6]), group.all_to_all([1, 2, 3], [4])]
    yield "rank zero", [group.rank_zero([1, 2, 3]), ray.get(group.rank_zero_later(proto()))]
    yield "rank zero, a function", group.execute_func_rank_zero(lambda value: value + 1, 2)
    yield "dp compute", group.dp_compute([1, 2, 3], second=[10, 20, 30])
    given = proto()
    yield "proto", [group.proto(given), group.proto(data=given), given]
    yield "proto, large", group.pairs(proto(6, 100_000)).batch["x"].sum(1)
    yield "proto, uneven", raised(AssertionError, group.proto, proto(7))
    yield "proto, a function", group.execute_with_func_generator(lambda self, data: self._marked(data), given)
    yield "metric", [group.metric(given), group.metric(DataProto(None, {"ids": np.arange(3)}))]
    yield "layout", [group.pairs(given), group.pairs(table())]
    yield (
        "layout, later",
        [group.reversed_later(given).get(), group.reversed_later(table(), extra=table()).get()],
    )
    yield "layout, to sources", group.to_sources(given)
    yield "a function, on one worker", ray.get(group.workers[1].__ray_call__.remote(lambda self: self.rank))
    yield "custom", group.custom(["a", "b"])
    yield "direct", [raised(NotImplementedError, group.direct), ray.get(group.workers[2].direct.remote())]
    yield (
        "by name",
        [group.execute_all_sync("unregistered", 1), group.execute_rank_zero_sync("unregistered", 2)],
    )
    yield "collective", group.all_reduce()
    names = "RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE", "RAY_LOCAL_WORLD_SIZE", "WG_PREFIX", "OWN"
    yield "variables", group.variables(*names)
    master = [group.master_address, group.master_port]
    yield "master", group.variables("MASTER_ADDR", "MASTER_PORT") == [master] * 3
    yield "error", ["no such row" in raised(KeyError, group.fail), group.one_to_all()]


def future_cases(group, other):
    future = group.proto_later(proto())
    assert type(future) is DataProtoFuture
    yield "future", [future.get(), group.proto(future), group.proto_unfetched(future)]
    yield "future, to another group", other.pairs(group.reversed_later(other.proto_later(proto())))
    refs = group.one_to_all_later("v")
    yield "references as arguments", group.all_to_all(refs[::-1], second=[refs[0]] * 3)
    yield "references of two groups", ray.get(refs + other.one_to_all_later("w"))

    async def gather():
        return await asyncio.gather(*group.one_to_all_later("v"))

    yield "awaited", asyncio.run(gather())
    path = Path(f"{sys.argv[2]}.open").absolute()
    waiting = group.wait_for(str(path))
    raised(ray.exceptions.GetTimeoutError, ray.get, waiting, timeout=0.05)
    path.touch()
    yield "timeout", ray.get(waiting)


def colocation_cases(kind, colocated, fused):
    groups = colocated.spawn({"actor", "critic", "gate"})
    actor, critic, gate = groups["actor"], groups["critic"], groups["gate"]
    yield "colocated", [actor.one_to_all(), critic.pairs(actor.proto_later(proto())), critic.rank_zero(1)]
    yield "colocated, processes", actor.pid() == critic.pid()
    waiting = gate.wait()
    gate.open()
    yield "async", ray.get(waiting)

    groups = fused.spawn({"actor", "critic"})
    actor, critic = groups["actor"], groups["critic"]
    yield "fused", [actor.neighbour("critic"), critic.pairs(actor.proto_later(proto())), critic.rank_zero(1)]
    fused.fuse({"actor", "critic"})
    yield "fuse", [fused.critic.one_to_all(), fused.execute_func_rank_zero(len, "ab")]
    for name, borrower in ("own", kind), ("Ray's", RayWorkerGroup):
        part = borrower.from_detached(
            worker_handles=colocated.workers[1:], ray_cls_with_init=colocated.ray_cls_with_init
        )
        yield f"handles, in {name} group", part.critic_one_to_all(1)


def check_meta_info_is_not_cut(mesh):
    given = proto(3, stop=[7, 8, 9], betas=(0.9, 0.99))
    _, back = mesh.map("unregistered")(given).result()
    assert plain(back)[:3] == plain(given)[:3]
    assert back.meta_info == {key: (value,) * 3 for key, value in given.meta_info.items()}


def check_shoal_alone(kind, group):
    import shoal

    assert not ray.is_initialized()
    assert not any(group.execute_all_sync("execute_func_rank_zero", lambda: ray.is_initialized()))
    model = role(Model, 1)
    assert "cannot be detached" in raised(shoal.Error, on_pool, kind, 1, model, detached=True)
    assert "env: {'RANK'}" in raised(ValueError, on_pool, kind, 1, model, worker_env={"RANK": "1"})
    assert "as many processes" in raised(ValueError, kind, RayResourcePool([2, 1]), model)
    assert "master_port_range" in raised(shoal.Error, on_pool, kind, 1, model, master_port_range=[9000, 9100])
    master = on_pool(kind, 1, model, master_addr="127.0.0.1", master_port=9000, name_prefix="test")
    assert master.execute_all_sync("get_master_addr_port") == [("127.0.0.1", "9000")]
    assert "after ray.init()" in raised(
        shoal.Error, kind, RayResourcePool([1], accelerator_type="H20"), model
    )
    restarting = RayClassWithInitArgs(ray.remote(max_restarts=2)(Model), 1)
    assert "{'max_restarts': 2}" in raised(shoal.Error, on_pool, kind, 1, restarting)
    check_meta_info_is_not_cut(group.mesh)
    assert "cannot cut a int" in raised(TypeError, group.pairs, 1)
    assert "no method 'typo'" in raised(AttributeError, getattr, group.workers[0], "typo")
    assert "needs one source for dp rank 0, and has 2" in raised(ValueError, group.two_sources, proto())
    death = raised(shoal.WorkerDied, group.die)
    assert "model[1]" in death, death
    assert "SIGALRM during die()" in death, death
    assert [group._is_worker_alive(worker) for worker in group.workers] == [True, False, True]
    group.mesh.stop()

    kind = functools.partial(kind, name_prefix="gpu")  # equal variables, so that they share the imports
    pool = RayResourcePool([2])
    first, second, apart = (kind(one, model) for one in (pool, pool, RayResourcePool([2])))
    masks = [one.variables("CUDA_VISIBLE_DEVICES") for one in (first, second, apart)]
    assert masks == [[["4"], ["5"]], [["4"], ["5"]], [["6"], ["7"]]], masks
    first.mesh.stop()
    second.mesh.stop()
    assert kind(pool, model).variables("CUDA_VISIBLE_DEVICES") == masks[0]


def main(system, result_file):
    if system == "ray":
        ray.init()
        kind = RayWorkerGroup
    else:
        from shoal.integrations.verl import ShoalWorkerGroup

        os.environ["CUDA_VISIBLE_DEVICES"] = "4,5,6,7"
        kind = type("Preloaded", (ShoalWorkerGroup,), {})
        kind.__init__ = functools.partialmethod(
            ShoalWorkerGroup.__init__, spawn_options={"preload": ["verl"]}
        )
    roles = {"actor": role(Model, 2, label="actor"), "critic": role(Model, 3, label="critic")}
    group = on_pool(kind, 3, role(Model, 5), name_prefix="test", worker_env={"OWN": "1"}, device_name="cuda")
    colocated = on_pool(kind, 2, base.create_colocated_worker_cls({**roles, "gate": role(Gate)}))
    fused = on_pool(kind, 2, base.create_colocated_worker_cls_fused(roles))
    results = {}
    for cases in (
        dispatch_cases(group),
        future_cases(group, colocated.spawn({"critic"})["critic"]),
        colocation_cases(kind, colocated, fused),
    ):
        results |= {name: plain(value) for name, value in cases}
    Path(result_file).write_text(json.dumps(results))
    if system == "shoal":
        check_shoal_alone(kind, group)


if __name__ == "__main__":
    main(*sys.argv[1:])
