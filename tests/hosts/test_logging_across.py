"""What workers on other hosts log reaches the run's folder."""

import time

from prelude import spawn, step

import shoal
from shoal._apps.dashboard.query import Query
from shoal._apps.dashboard.viewer import Viewer
from shoal._observe.records.runs import find_run


def test_figures_and_episodes_come_from_every_host(bed, across, runs):
    def program():
        def log():
            host = shoal.context().host
            for number in range(50):
                shoal.log(number, **{f"loss/{host}": number})
            shoal.log_episode(7, [{"role": "assistant", "content": host * 10_000}])

        spawn(3, hosts=3).all("run")(log).result()
        step("logged")

    driver = across(bed, program)
    driver.expect("logged")
    viewer, query = Viewer(find_run(None)), Query(look=True, episodes=True)
    while viewer.answer(query)["episodes"]["total"] < 3:
        time.sleep(0.02)
    answer = viewer.answer(Query(look=True, charts=True, episodes=True))
    [chart] = answer["charts"]["charts"]
    curve = [[number, number] for number in range(50)]
    assert {line["name"]: line["points"] for line in chart["lines"]} == {
        f"loss/{node.name}": curve for node in bed.nodes
    }
    assert sorted(row["glimpse"][:2] for row in answer["episodes"]["rows"]) == ["n1", "n2", "n3"]
    driver.send()
    driver.finish()
    assert driver.stderr == ""
