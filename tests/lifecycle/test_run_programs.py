"""Classes from wherever people write them."""

import dataclasses
import os
import sys

import pytest
from prelude import Actor, spawn
from scripting import script_of

import shoal


def program():
    print("the program ran")
    SCALE = 10

    @dataclasses.dataclass
    class Point:
        x: int

    class Mistake(Exception):
        pass

    class Mover:
        def move(self, point):
            return Point(point.x * SCALE)

        def fail(self):
            raise Mistake("on purpose")

    cluster = shoal.start()
    mesh = cluster.spawn(Mover, 2)()
    print("moved", mesh.all(Mover.move)(Point(1)).result() == [Point(10)] * 2)
    try:
        mesh.one(Mover.fail)().result()
    except Mistake as error:
        print("caught", error)


# It is also typed at a prompt, where a blank line ends a block.
PROGRAM = script_of(program).replace("\n\n ", "\n ") + "\n"


@pytest.mark.parametrize("arguments", [["main.py"], ["-m", "main"], ["-c", PROGRAM], ["-"], ["-i"]], ids=len)
def test_a_main_program_needs_no_guard(python, arguments):
    driver = python(*arguments, files={"main.py": PROGRAM})
    if arguments in (["-"], ["-i"]):
        driver.send(PROGRAM)
    assert driver.finish().splitlines() == ["the program ran", "moved True", "caught on purpose"]


def test_a_module_beside_the_script_is_found_from_another_directory(python):
    def neighbour():
        class Actor:
            def where(self):
                return os.getcwd()

    def main():
        import neighbour

        os.chdir("/")
        print(shoal.start().spawn(neighbour.Actor)().one("where")().result())

    files = {"neighbour.py": script_of(neighbour), "main.py": script_of(main)}
    assert python("main.py", files=files).finish() == "/\n"


def test_ipython_cells_can_be_run_again_and_can_await(python):
    pytest.importorskip("IPython")

    def edited():
        class Mover:
            def move(self, point):
                return -point.x

    async def calls(cluster, mesh, Mover, Point):
        print("old mesh", await mesh.one(Mover.move)(Point(2)))
        print("new mesh", await cluster.spawn(Mover)().one(Mover.move)(Point(2)))

    cells = [PROGRAM, script_of(edited), *script_of(calls).splitlines()]

    def shell():
        os.environ["IPYTHONDIR"] = os.getcwd()
        from IPython.core.interactiveshell import InteractiveShell

        for cell in cells:
            InteractiveShell.instance().run_cell(cell).raise_error()

    lines = python("shell.py", files={"shell.py": script_of(shell)}).finish().splitlines()
    assert lines[1:] == ["moved True", "caught on purpose", "old mesh Point(x=20)", "new mesh -2"]


def test_a_worker_prints_to_the_drivers_output_and_leaves_its_input_alone(drive):
    @drive
    def driver():
        spawn().one(Actor.run)(lambda: print("worker read", repr(sys.stdin.read()))).result()
        print("driver read", input())

    driver.send("typed\n")
    assert sorted(driver.finish().splitlines()) == ["actor[0] | worker read ''", "driver read typed"]
