"""What every transport of weights must do. A test class inherits the suite, and gives it a `transport`."""

from dataclasses import replace
from unittest import mock

import pytest
import torch
from sharded_model import (
    SHAPES,
    Side,
    allocate,
    load,
    one_at_a_time,
    shards,
    spoil,
    synchronize,
    train,
    verify,
)

import shoal
from shoal import weights
from shoal.weights._transport import buckets, native

PATIENCE = 100  # seconds for one call

# The pieces are then shorter than a row of "embed", and yet not many.
SMALL_SHAPES = SHAPES | {"embed": (12, 520), "proj": (6, 258)}
SMALL_RING_BYTES, SMALL_STAGING_BYTES = 2048, 8000

ROWS = Side(axis=0, dtypes={"scale": torch.int64})
COLUMNS = Side(
    dtype=torch.bfloat16, axis=1, is_transposed=True, dtypes={"norm": torch.half, "scale": torch.int64}
)
MIXED = Side(dtype=torch.bfloat16, dtypes={"norm": torch.float32, "proj": torch.half})


class Transport:
    """Ranks between which a push takes one way.

    A rank is a callable that starts `function(actor, *args)` there and returns a future. `group` is called
    in each rank for its process group.
    """

    sends_deltas = True

    def __init__(self, ranks, device="cpu", group=lambda: None, forced=None):
        self.ranks, self.device, self.group, self.forced = ranks, device, group, forced

    def placed(self, descriptions):
        return descriptions

    def before_push(self, ends):
        pass

    def after_push(self, ends):
        pass

    def renew_group(self):
        """After a failure part way. True if the group is the user's, so that the ends are made anew."""
        return False


class GivenGroup(Transport):
    """`form` makes a `shoal.torch_group` of the ranks."""

    def __init__(self, ranks, device, form):
        self._form, self._group = form, form()
        super().__init__(ranks, device, self._group.get)

    def renew_group(self):
        self.close()
        self._group = self._form()
        self.group = self._group.get
        return True

    def close(self):
        self._group.close()


def ranks_of(*meshes):
    return [mesh[rank].one("run") for mesh in meshes for rank in range(len(mesh))]


def on(ranks, function, *args):
    return [future.result(PATIENCE) for future in [rank(function, *args) for rank in ranks]]


def error_of(future):
    """Its text, or None."""
    try:
        future.result(PATIENCE)
    except shoal.Error as error:
        return str(error)
    return None


class Ends:
    """A Sender in each of the first ranks, by default half of them, and a Receiver in each of the rest."""

    def __init__(self, transport, given, taken, *, senders=None, gives=shards, loads_to=None, **options):
        self.transport, self.gives, self.loads_to = transport, gives, loads_to
        split = senders or len(transport.ranks) // 2
        self.senders, self.receivers = transport.ranks[:split], transport.ranks[split:]
        shapes = SMALL_SHAPES if options.get("in_pieces") else SHAPES
        self.given = replace(given, device=transport.device, shapes=shapes)
        taken = replace(taken, device=loads_to or transport.device, shapes=shapes)
        for ranks, side in (self.senders, self.given), (self.receivers, taken):
            for number, rank in enumerate(ranks):
                on([rank], allocate, side, (number, len(ranks)))
        self._connect(transport.group, transport.forced, gives, loads_to, **options)

    def _connect(self, group, forced, gives, loads_to, delta=False, in_pieces=False):
        def describe(actor, is_sender):
            options = {"transport": forced, "group": group()}
            if is_sender:
                actor.end = weights.Sender(lambda: gives(actor), delta=delta, **options)
                actor.push = lambda: actor.end.send().bytes_moved
            elif loads_to:
                actor.end = weights.Receiver(device=loads_to, **options)
                actor.push = lambda: load(actor, actor.end.tensors())
            else:
                actor.end = weights.Receiver(lambda: shards(actor), **options)
                actor.push = lambda: actor.end.receive().bytes_moved
            actor.label = f"{'sender' if is_sender else 'receiver'} {actor.place[0]}"
            return replace(actor.end.describe(), label=actor.label)

        def connect(actor):
            with (
                mock.patch.object(native, "ring_bytes", SMALL_RING_BYTES if in_pieces else 0),
                mock.patch.object(buckets, "staging_bytes", SMALL_STAGING_BYTES if in_pieces else 64 << 20),
            ):
                actor.end.connect(descriptions)

        descriptions = self.transport.placed(
            on(self.senders, describe, True) + on(self.receivers, describe, False)
        )
        for rank in self.transport.ranks:  # in turn, since threads share the patches
            on([rank], connect)

    def start_push(self):
        self.transport.before_push(self)
        return [rank(lambda actor: actor.push()) for rank in self.transport.ranks]

    def step(self, version, every=1, spoils=True):
        """Pushes new values and checks them. Returns the bytes that each receiver got."""
        on(self.senders, train, version, every)
        if spoils and not self.loads_to:
            on(self.receivers, spoil)
        moved = [future.result(PATIENCE) for future in self.start_push()]
        # A receiver that were still reading its source would get this.
        on(self.senders, spoil)
        on(self.senders, synchronize)
        on(self.receivers, verify, self.given, version, every)
        self.transport.after_push(self)
        return moved[len(self.senders) :]

    def errors_of_push(self):
        errors = list(map(error_of, self.start_push()))
        assert None not in errors, errors
        return errors

    def versions(self):
        return set(on(self.transport.ranks, lambda actor: actor.end.version))

    def are_complete(self):
        return set(on(self.receivers, lambda actor: actor.end.complete))

    def close(self):
        on(self.transport.ranks, lambda actor: actor.end.close())


either_size = pytest.mark.parametrize("in_pieces", [False, True], ids=["at once", "in pieces"])
either_source = pytest.mark.parametrize("gives", [shards, one_at_a_time], ids=["mapping", "generator"])


class TransportSuite:
    @pytest.fixture
    def connect(self, transport):
        made = []

        def connect(*sides, **options):
            made.append(Ends(transport, *sides, **options))
            return made[-1]

        yield connect
        for ends in made:
            ends.close()

    @either_size
    def test_rows_become_columns_of_other_dtypes(self, connect, in_pieces):
        ends = connect(ROWS, COLUMNS, in_pieces=in_pieces)
        for version in 1, 2, 3:  # IPC handles are kept only from the second on
            ends.step(version)
            assert ends.versions() == {version}

    @pytest.mark.parametrize(
        ("given", "taken"), [(ROWS, COLUMNS), (Side(), MIXED)], ids=["shards", "replicas"]
    )
    def test_a_generator_may_reuse_its_buffer(self, connect, given, taken):
        ends = connect(given, taken, gives=one_at_a_time)
        for version in 1, 2:
            ends.step(version)

    @either_size
    @either_source
    def test_a_loader_gets_whole_tensors_even_from_deltas(self, connect, transport, gives, in_pieces):
        whole = replace(ROWS, axis=None)
        ends = connect(ROWS, whole, gives=gives, loads_to=transport.device, delta=True, in_pieces=in_pieces)
        for version in 1, 2, 3:
            ends.step(version, every=50)
        assert ends.versions() == {3}

    @either_size
    def test_a_delta_is_small_unless_much_has_changed_or_a_target_has(self, connect, transport, in_pieces):
        def nudge(actor):
            actor.shards["embed"].tensor[5, 7] += 1

        def is_sparse(version, every):
            moved = ends.step(version, every, spoils=False)
            return [
                size < (0.1 if in_pieces else 0.07) * whole for size, whole in zip(moved, dense, strict=True)
            ]

        ends = connect(ROWS, COLUMNS, delta=True, in_pieces=in_pieces)
        dense = ends.step(1, every=50)
        assert set(is_sparse(2, every=50)) == {transport.sends_deltas}
        assert not any(is_sparse(3, every=1) + is_sparse(1, every=50))
        assert set(is_sparse(2, every=50)) == {transport.sends_deltas}
        on(ends.receivers[:1], nudge)
        assert not is_sparse(3, every=50)[0]
        assert ends.versions() == {6}

    def test_a_sender_that_refuses_leaves_the_targets_whole(self, connect):
        def forgetful(actor):
            return {
                name: shard for name, shard in shards(actor).items() if name != vars(actor).get("forgets")
            }

        ends = connect(ROWS, COLUMNS, gives=forgetful)
        ends.step(1)
        on(ends.senders, train, 2)
        on(ends.senders[-1:], setattr, "forgets", "proj")
        errors = ends.errors_of_push()
        on(ends.senders[-1:], delattr, "forgets")
        assert "now missing" in errors.pop(len(ends.senders) - 1)
        assert all("did not join" in error for error in errors), errors
        assert (ends.versions(), ends.are_complete()) == ({1}, {True})
        on(ends.receivers, verify, ends.given, 1)
        ends.step(2)

    def test_a_sender_that_fails_part_way_is_named_and_the_next_push_is_whole(self, connect, transport):
        def failing(actor):
            for count, pair in enumerate(shards(actor).items()):
                if count == 2 and vars(actor).pop("fails", False):
                    raise shoal.Error("out of luck")
                yield pair

        ends = connect(ROWS, COLUMNS, gives=failing, delta=True)
        ends.step(1, every=50)
        on(ends.senders, train, 2, 50)
        on(ends.senders[-1:], setattr, "fails", True)
        [label] = on(ends.senders[-1:], lambda actor: actor.label)
        errors = ends.errors_of_push()
        assert "out of luck" in errors.pop(len(ends.senders) - 1)
        assert all(f"{label} failed during the push" in error for error in errors), errors
        assert (ends.versions(), ends.are_complete()) == ({1}, {False})
        if transport.renew_group():
            ends.close()
            ends = connect(ROWS, COLUMNS)
        ends.step(2, every=50, spoils=False)
        assert ends.are_complete() == {True}

    @pytest.mark.parametrize(
        ("senders", "gives"), [(2, shards), (1, one_at_a_time)], ids=["two", "generator"]
    )
    def test_a_push_goes_round_a_receiver_that_fails_part_way(self, connect, transport, senders, gives):
        def fail_once(actor):
            def failing():
                actor.push = push
                next(pairs := actor.end.tensors())
                pairs.throw(shoal.Error("out of luck"))

            push, actor.push = actor.push, failing
            return actor.label

        sides = ROWS, replace(ROWS, axis=None)
        options = {"senders": senders, "gives": gives, "loads_to": transport.device, "in_pieces": True}
        ends = connect(*sides, **options)
        ends.step(1)
        on(ends.senders, train, 2)
        [label] = on([victim := ends.receivers[-2]], fail_once)
        others = [rank for rank in ends.receivers if rank is not victim]
        for rank, future in zip(transport.ranks, ends.start_push(), strict=True):
            if rank is victim:
                with pytest.raises(weights.Incomplete, match="out of luck"):
                    future.result(PATIENCE)
            elif rank in others:
                future.result(PATIENCE)
            else:
                assert f"{label} failed during the push" in error_of(future)
        on(others, verify, ends.given, 2)
        assert set(on(others, lambda actor: actor.end.version)) == {2}
        assert set(on(ends.senders, lambda actor: actor.end.version)) == {1}
        assert on([victim], lambda actor: actor.end.complete) == [False]
        if transport.renew_group():
            ends.close()
            ends = connect(*sides, **options)
        ends.step(3)
        assert ends.are_complete() == {True}

    @pytest.mark.parametrize("is_lazy", [False, True], ids=["mapping", "generator"])
    def test_replicas_are_compared_at_every_push(self, connect, transport, is_lazy):
        def gives(actor):
            """The second has another order in memory, and every rank has a `step` that no target wants."""
            rank, own = actor.place[0], shards(actor)
            if rank == 1:
                synchronize(actor)
                proj = own["proj"].tensor.T.contiguous().T
                own["proj"] = proj if proj.is_cuda else proj.numpy()
            own["step"] = torch.tensor(rank)
            return iter(own.items()) if is_lazy else own

        def change(actor):
            synchronize(actor)
            actor.shards["proj"].tensor.add_(1)

        ends = connect(Side(), Side(), senders=3, gives=gives)
        ends.step(1)
        on(ends.senders, train, 2)
        on(ends.senders[2:], change)
        errors = ends.errors_of_push()
        assert all("give different values for weight 'proj'" in error for error in errors), errors
        # A generator's tensors are seen only as they pass.
        assert (ends.versions(), ends.are_complete()) == ({1}, {not is_lazy})
        if not is_lazy:
            on(ends.receivers, verify, ends.given, 1)
        ends.step(2)
        assert (ends.versions(), ends.are_complete()) == ({2}, {True})
