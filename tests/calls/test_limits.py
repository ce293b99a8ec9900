"""What happens at and past the limits of docs/limits.md that no other test meets."""

import os
import pickle

import pytest

import shoal
from shoal import _core


class Actor:
    def run(self, _, function, *args):
        return function(*args)

    def echo(self, value):
        return value


@pytest.fixture(scope="module")
def mesh(cluster):
    return cluster.spawn(Actor, 2)()


def nested(depth):
    value = [1, 2]
    for _ in range(depth):
        value = {"inner": value}
    return value


def holding_itself():
    value = {"rows": [1, 2]}
    value["again"] = value["twice"] = value
    return value


def test_a_batch_may_be_64_deep(mesh):
    assert mesh.map(Actor.echo)(nested(64)).result() == nested(64)


@pytest.mark.parametrize("make", [lambda: nested(65), holding_itself])
def test_a_deeper_batch_or_result_is_refused(mesh, make):
    with pytest.raises(ValueError, match=r"argument 1 .* nested over 64 deep, or one holds itself"):
        mesh.map(Actor.echo)(make())
    result = mesh.map(Actor.run)([1, 2], make)
    for future in result, mesh.map(Actor.echo)(result):
        with pytest.raises(shoal.Error, match=r"cannot be joined: .* nested over 64 deep"):
            future.result()


def test_another_value_may_hold_itself(mesh):
    value = mesh.one(Actor.echo)(holding_itself()).result()
    assert value["again"] is value


def test_a_value_too_deep_to_pickle_fails_its_call_alone(mesh):
    with pytest.raises(TypeError, match=r"argument 1 .* cannot be sent: .* deep recursion"):
        mesh.all(Actor.echo)(nested(50_000))
    with pytest.raises(pickle.PicklingError, match="deep recursion"):
        mesh.all(Actor.run)(None, nested, 50_000).result()
    assert mesh.all(Actor.echo)(1).result() == [1, 1]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"shape": 10**9}, "at most 65,536 ranks, and the shape 1000000000 has 1,000,000,000"),
        ({"shape": {"dp": 65_537, "tp": 1}}, "at most 65,536 ranks"),
        ({"shape": {"x" * 257: 1}}, r"at most 256 characters, and 'x{20}\.\.\.' has 257"),
        ({"name": "x" * 10**6}, "at most 256 characters"),
        ({"env": {"BIG": "x" * 10**7}}, "BIG has 10,000,004 bytes"),
    ],
)
def test_a_spawn_past_a_limit_is_refused_before_anything_starts(cluster, options, message):
    with pytest.raises(ValueError, match=message):
        cluster.spawn(Actor, **options)


def test_the_longest_names_and_variable_work(cluster):
    value = "x" * (32 * os.sysconf("SC_PAGESIZE") - len("BIG=") - 1)
    mesh = cluster.spawn(Actor, {"a" * 256: 1}, name="é" * 256, env={"BIG": value})()
    assert mesh.one(Actor.run)(None, os.getenv, "BIG").result() == value


@pytest.mark.parametrize("is_ready", [True, False])
def test_small_results_cannot_overflow_a_frame(mesh, gate, is_ready):
    small = mesh[0].one(Actor.run)(None, lambda: (gate.hold(), bytes(32_000))[1])
    if is_ready:
        gate.open()
        small.result()
    greedy = mesh.all(Actor.echo)([shoal.after(small) for _ in range(70_000)])
    later = mesh.all(Actor.echo)(shoal.after(greedy))
    gate.open()
    for future in greedy, later:
        with pytest.raises(shoal.Error, match=r"echo\(\) was not sent: .* over 512 MiB"):
            future.result()
    assert mesh.all(Actor.echo)(shoal.after(small)).result() == [bytes(32_000)] * 2


def test_small_pieces_cannot_overflow_a_frame(mesh, monkeypatch):
    monkeypatch.setattr("shoal._client.packing._MOST_INLINE_BYTES", 100_000)
    with pytest.raises(ValueError, match="Use fewer markers"):
        mesh.all(Actor.echo)([shoal.each([bytes(30_000)] * 2) for _ in range(2)])
    assert mesh.all(Actor.echo)(shoal.each([bytes(200_000)] * 2)).result() == [bytes(200_000)] * 2


def test_a_channel_with_too_many_sources_is_refused():
    """At the core, since no test machine holds that many workers."""

    def receiver_of(sources):
        rank = "rank", 0, [("uint8", 1, (8,), (((0,), (8,)),))]
        return _core.Receiver(_core.Plan([(["w"], [0], [-1])], "", [rank] * sources, [rank], False, 0), 0)

    receiver_of(10240)
    with pytest.raises(ValueError, match=r"at most 10240 source ranks .* has 10241 and 1"):
        receiver_of(10241)
