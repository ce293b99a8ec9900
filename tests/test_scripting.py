"""Many tests' assertions are in scripts, so a script must have all of its function and little else."""

import functools
import sys
from pathlib import Path

import pytest
from prelude import Actor, raised
from scripting import script_of


def test_a_script_has_what_its_body_uses_in_main_and_imports_nothing_of_the_tests(python):
    path = Path("from the test")

    def program():
        @functools.cache
        def cached():
            return Actor().run(str, path)

        print(cached(), cached.cache_info().currsize, cached.__qualname__, Actor.__module__)
        print({"prelude", "psutil", "pytest", "shoal"} & set(sys.modules))

    assert python("-c", script_of(program)).finish() == "from the test 1 cached __main__\nset()\n"


def test_a_check_that_fails_ends_the_script(python):
    def program():
        raised(KeyError, int)

    driver = python("-c", script_of(program))
    driver.finish(1)
    assert "AssertionError: it raised no KeyError" in driver.stderr


def test_a_name_cannot_have_two_values():
    def printing(word):
        def program():
            print(word)

        return program

    with pytest.raises(AssertionError, match="word means two things"):
        script_of(printing("one"), printing("another"))
