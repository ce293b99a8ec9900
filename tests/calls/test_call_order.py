import itertools
import random
from concurrent.futures import ThreadPoolExecutor

from call_actors import Async, Plain

import shoal

CALLS = 300


def send_to_random_slices(mesh, caller):
    """Returns the ranks of each call."""
    choose = random.Random(caller)
    targets = [choose.sample(range(4), choose.randint(1, 4)) for _ in range(CALLS)]
    futures = [mesh[ranks].all(Plain.note)((caller, number)) for number, ranks in enumerate(targets)]
    for future in futures:
        future.result()
    return targets


def assert_one_order(logs, targets_by_caller):
    for rank, log in enumerate(logs):
        for caller, targets in enumerate(targets_by_caller):
            sent = [number for number, ranks in enumerate(targets) if rank in ranks]
            assert [number for who, number in log if who == caller] == sent
    for first, second in itertools.combinations(logs, 2):
        shared = set(first) & set(second)
        assert [call for call in first if call in shared] == [call for call in second if call in shared]


def test_racing_threads_and_workers_on_overlapping_slices_give_one_order(four, grid):
    from_workers = grid.all(Plain.run)(send_to_random_slices, four, shoal.each(range(4)))
    with ThreadPoolExecutor(4) as threads:
        from_threads = list(threads.map(send_to_random_slices, [four] * 4, range(4, 8)))
    targets = from_workers.result() + from_threads
    assert_one_order(four.all(Plain.take_log)().result(), targets)


def test_a_large_call_is_not_overtaken_by_a_small_one(four):
    entries = [bytes(size) for size in (1, 3_000_000, 2, 40_000, 3, 20_000) * 5]
    for entry in entries:
        four.all(Plain.note)(entry)
    assert four.all(Plain.take_log)().result() == [entries] * 4


def test_a_call_that_waits_for_its_input_keeps_its_place(four, grid, gate):
    four.all(Plain.note)(shoal.after(grid[3].one(Plain.hold)(gate)))
    later = four.all(Plain.note)("later")
    gate.wait_for_ranks(3)
    assert not later.done()
    gate.open()
    assert four.all(Plain.take_log)().result() == [[3, "later"]] * 4


def test_plain_and_async_methods_start_in_the_order_of_their_calls(concurrent):
    for number in range(200):
        concurrent.one(Async.note_async if number % 3 else Async.note)(number)
    assert concurrent.one(Plain.take_log)().result() == list(range(200))


def test_calls_queue_behind_the_constructor(spawn, gate):
    class Slow(Plain):
        def __init__(self):
            gate.hold()
            super().__init__()

    mesh = spawn(Slow)()
    future = mesh.one(Plain.note)(1)
    gate.wait_for_ranks(0)
    assert not future.done()
    gate.open()
    assert future.result() == 1
