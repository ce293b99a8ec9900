"""Tests write their programs as functions, so that ruff sees them. This turns those into scripts."""

import ast
import inspect
import pickle
import symtable
import textwrap
from pathlib import Path

TESTS = Path(__file__).parent


def script_of(*programs):
    """The bodies of these functions, one after another, as the top level of a script.

    A parameter is a name that an earlier body has set. Whatever else a body takes from around it is
    defined ahead of it, and nothing more: modules are imported, the tests' own functions and classes are
    copied, so that they too live in `__main__`, and other values are pickled.
    """
    definitions, bodies = {}, []
    for program in programs:
        source = _source(program)
        [function] = ast.parse(source).body
        first = min(node.lineno for node in ast.walk(function.body[0]) if hasattr(node, "lineno"))
        bodies.append(textwrap.dedent("".join(source.splitlines(True)[first - 1 :])))
        _define_all(_symbols(source).lookup(function.name).get_namespace(), program, definitions)
    return "\n".join([*definitions.values(), *bodies])


def _source(definition):
    return textwrap.dedent(inspect.getsource(definition))


def _symbols(source):
    return symtable.symtable(source, "<program>", "exec")


def _define_all(symbols, user, definitions):
    if inspect.isfunction(user):
        around = user.__globals__ | inspect.getclosurevars(user).nonlocals
    else:
        around = vars(inspect.getmodule(user))
    for name in _outer_names(symbols):
        if name in around and name != user.__name__ and not name.startswith("__"):
            text = _definition(name, around[name], definitions)
            assert definitions.setdefault(name, text) == text, f"{name} means two things in one script"


def _outer_names(symbols):
    yield from (one.get_name() for one in symbols.get_symbols() if one.is_global() and one.is_referenced())
    for inner in symbols.get_children():
        yield from _outer_names(inner)


def _definition(name, value, definitions):
    if inspect.ismodule(value):
        return f"import {value.__name__} as {name}"
    if not _is_the_tests_own(value):
        return f"{name} = __import__('pickle').loads({pickle.dumps(value)})"
    source = _source(value)
    _define_all(_symbols(source), value, definitions)
    return source if name == value.__name__ else f"{source}{name} = {value.__name__}"


def _is_the_tests_own(value):
    is_definition = inspect.isfunction(value) or inspect.isclass(value)
    return is_definition and TESTS in Path(getattr(inspect.getmodule(value), "__file__", "")).parents
