import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from call_actors import Async, Plain

import shoal


def test_a_call_that_no_rank_has_started_runs_on_none(four, gate):
    four.all(Plain.hold)(gate)
    before, doomed, later = (four.all(Plain.note)(word) for word in ("before", "doomed", "later"))
    assert doomed.cancel()
    assert doomed.cancel()
    assert doomed.done()
    with pytest.raises(shoal.Cancelled, match=r"note\(\)"):
        doomed.result()
    gate.open()
    assert four.all(Plain.take_log)().result() == [["before", "later"]] * 4
    assert not before.cancel()
    assert later.result() == ["later"] * 4


def test_a_call_that_one_rank_has_started_runs_on_all(four, gate):
    four[1:].all(Plain.hold)(gate)
    future = four.all(Plain.hold)(gate)
    gate.wait_for_ranks(0)
    assert not future.cancel()
    gate.open()
    assert future.result() == [0, 1, 2, 3]


def test_an_async_method_that_has_started_is_not_cancelled(concurrent):
    future = concurrent.one(Async.wait)("kept")
    concurrent.one(Async.rank)().result()
    assert not future.cancel()
    concurrent.one(Async.release)()
    assert future.result() == "kept"


def test_cancelling_fails_dependents_and_frees_their_place(four, grid, gate):
    four.all(Plain.hold)(gate)
    chain = [four.one(Plain.note)(0)]
    for _ in range(50):
        chain.append(grid.all(Plain.note)(shoal.after(chain[-1])))
    assert chain[0].cancel()
    for future in (chain[-1], grid.all(Plain.note)(shoal.after(chain[0]))):
        with pytest.raises(shoal.Cancelled):
            future.result()
    assert grid.all(Plain.take_log)().result() == [[]] * 4


def test_cancelling_a_dependent_leaves_its_input_alone(four, grid, gate):
    source = four[1].one(Plain.hold)(gate)
    assert grid.all(Plain.note)(shoal.after(source)).cancel()
    assert grid.all(Plain.take_log)().result() == [[]] * 4
    gate.open()
    assert source.result() == 1


def race(mesh, caller):
    """Returns the calls that could not be cancelled."""
    kept = []
    for burst in range(40):
        futures = {(caller, burst, n): mesh.all(Plain.note)((caller, burst, n)) for n in range(5)}
        kept += [entry for entry, future in reversed(futures.items()) if not future.cancel()]
    return kept


def test_cancels_that_race_with_the_ranks_act_on_all_or_none(four, grid):
    from_workers = grid[:2].all(Plain.run)(race, four, shoal.each([0, 1]))
    with ThreadPoolExecutor(2) as threads:
        kept = [*threads.map(race, [four] * 2, [2, 3]), *from_workers.result()]
    logs = four.all(Plain.take_log)().result()
    assert logs == [logs[0]] * 4
    assert sorted(logs[0]) == sorted(entry for entries in kept for entry in entries)


def test_threads_that_cancel_one_call_get_one_answer(four):
    together = threading.Barrier(3)

    def cancel(future):
        together.wait()
        return future.cancel()

    with ThreadPoolExecutor(3) as threads:
        for number in range(50):
            future = four.all(Plain.note)(number)
            answers = set(threads.map(cancel, [future] * 3))
            logs = four.all(Plain.take_log)().result()
            assert (answers, logs) in (({True}, [[]] * 4), ({False}, [[number]] * 4))
