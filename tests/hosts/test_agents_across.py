"""`shoal grpo --agent`, with agents on another host than their endpoint."""

import pytest
from recipes.doors import DOORS, arguments, assert_learnt
from scripting import script_of


@pytest.mark.slow
@pytest.mark.timeout(400)
def test_an_agent_learns_on_two_hosts(bed, on_hosts, tmp_path):
    def program():
        import sys
        from unittest import mock

        from plain_engine import PlainEngine

        from shoal._cli import main

        with mock.patch("shoal._engines.choice.start_engine", lambda _, hosts, __: PlainEngine(hosts, False)):
            sys.exit(main(sys.argv[1:]))

    words = arguments(tmp_path, f"--agent={DOORS}:telling_its_way", "--hosts=2")
    driver = on_hosts(bed, "main.py", *words, nodes=bed.nodes[:2], files={"main.py": script_of(program)})
    driver.finish()
    assert_learnt(tmp_path)
    ways = {tuple(way.name.split()[1:]) for way in driver.folder.glob("from *")}
    assert ways == {("n1", bed.nodes[0].address), ("n2", bed.nodes[0].address)}
