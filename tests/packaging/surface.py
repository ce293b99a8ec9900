"""Lists the public surface that docs/api.md defines. Run it to rewrite public_surface.txt.

It reads the source, since most adapters cannot be imported without their frameworks. Types are left to mypy.
"""

import argparse
import ast
import dataclasses
from collections.abc import Iterator
from pathlib import Path

from shoal._cli import make_parser
from shoal._engines.placement.role import Options, RayOptions
from shoal.recipes import grpo, offline

PACKAGE = Path(__file__).parents[2] / "python/shoal"
RECORD = Path(__file__).with_name("public_surface.txt")

MADE_BY_SHOAL = {"Channel", "Cluster", "Future", "Mesh", "policy.Policy", "Stream", "TorchGroup"}
MADE_BY_SHOAL |= {"Chat", "Context", "Report", "Result", "WorkerStatus"}
NAME_ONLY = {"Description", "InferenceWorker", "Options", "WorkerExtension"}  # a recipe's options come last
NAME_ONLY |= {"ActorPGWorker", "ActorWorker", "InferWorker", "SendsWeights"}  # only ROLL calls their methods
# Their other members are their frameworks'.
CONSTRUCTOR_ONLY = {"ShoalCheckpointEngine", "ShoalScheduler", "ShoalWorkerGroup", "Transport"}
CONSTRUCTOR_ONLY |= {"ShoalPPOTrainer"}


def lines() -> Iterator[str]:
    for file in sorted(PACKAGE.rglob("*.py")):
        parts = file.relative_to(PACKAGE.parent).with_suffix("").parts
        module = ".".join(parts).removesuffix(".__init__")
        if not any(part.startswith("_") and part != "__main__" for part in module.split(".")):
            yield f"module {module}"
            exported = _statement(file, "__all__")
            for name in ast.literal_eval(exported.value) if exported else ():
                yield from _describe(f"{module}.{name}", *_definition(file, name))
    yield from (f"spawn option {name}" for name in Options.__annotations__)
    yield from (f"spawn option ray.{name}" for name in RayOptions.__annotations__)
    for recipe in grpo, offline:
        for option in dataclasses.fields(recipe.Options):
            about = option.metadata["about"]
            other = f", or {about.with_data!r} with data" if about.with_data != about.default else ""
            yield f"{recipe.__name__}.Options.{option.name} = {about.default!r}{other}"
    yield from _flags(make_parser())


def _statement(file: Path, name: str):
    for node in ast.walk(ast.parse(file.read_text())):
        match node:
            case ast.ClassDef(name=found) | ast.FunctionDef(name=found) if not node.col_offset:
                names = [found]
            case ast.Assign(targets=[ast.Name(id=found)]) | ast.AnnAssign(target=ast.Name(id=found)):
                names = [] if node.col_offset else [found]
            case ast.ImportFrom(names=aliases):
                names = [alias.name for alias in aliases]
            case _:
                names = []
        if name in names:
            return node
    return None


def _definition(file: Path, name: str):
    """The file and the statement, at the end of any imports. None for a module, or what is not Shoal's."""
    node = _statement(file, name)
    if not isinstance(node, ast.ImportFrom):
        return file, node
    start = file.parents[node.level - 1] if node.level else PACKAGE.parent
    home = start.joinpath(*(node.module or name).split("."))
    found = [path for path in (home.with_suffix(".py"), home / "__init__.py") if path.is_file()]
    return _definition(found[0], name) if found else (file, None)


def _describe(path: str, file: Path, node) -> Iterator[str]:
    if isinstance(node, ast.FunctionDef):
        yield _signature(path, node)
    elif not isinstance(node, ast.ClassDef) or node.name in NAME_ONLY:
        yield path
    else:
        bases = [ast.unparse(base).partition("[")[0] for base in node.bases]
        members = {}
        for base in bases.copy():
            _, parent = _definition(file, base)
            if isinstance(parent, ast.ClassDef) and not base.endswith(("Error", "Died")):  # a private one
                members |= _members(path, parent)
                bases.remove(base)
        members |= _members(path, node)
        if any(path.endswith(f".{name}") for name in MADE_BY_SHOAL):
            members.pop("__init__", None)
        if node.name in CONSTRUCTOR_ONLY:
            members = {"__init__": members["__init__"]}
        yield f"class {path}({', '.join(bases)})"
        yield from members.values()


def _members(path: str, node: ast.ClassDef) -> dict[str, str]:
    """Fields keep their order, which is that of a dataclass's constructor."""
    members = {}
    for member in node.body:
        match member:
            case ast.FunctionDef(name=name) | ast.AsyncFunctionDef(name=name):
                members[name] = _signature(f"{path}.{name}", member)
                for inner in ast.walk(member):
                    match inner:
                        case ast.Attribute(value=ast.Name(id="self"), attr=attribute, ctx=ast.Store()):
                            members[attribute] = f"{path}.{attribute}"
            case ast.AnnAssign(target=ast.Name(id=name), value=default):
                members[name] = f"{path}.{name}" + (f" = {ast.unparse(default)}" if default else "")
    return {name: line for name, line in members.items() if _is_public(name)}


def _is_public(name: str) -> bool:
    is_incidental = name in ("__repr__", "__str__", "__reduce__", "__post_init__", "__del__")
    if name == "args":  # every exception's
        return False
    return not name.startswith("_") or (name.endswith("__") and not is_incidental)


def _signature(path: str, node) -> str:
    decorators = [ast.unparse(decorator) for decorator in node.decorator_list]
    if "property" in decorators:
        return path
    for argument in ast.walk(node.args):
        if isinstance(argument, ast.arg):
            argument.annotation = None
    return f"{'async ' * isinstance(node, ast.AsyncFunctionDef)}{path}({ast.unparse(node.args)})"


def _flags(parser: argparse.ArgumentParser) -> Iterator[str]:
    for action in parser._actions:
        if isinstance(action, argparse._SubParsersAction):
            for command in action.choices.values():
                yield from _flags(command)
        elif not isinstance(action, argparse._HelpAction):
            words = [parser.prog, ", ".join(action.option_strings)]
            if action.nargs != 0:
                words.append(action.metavar or action.dest.upper())
            if action.choices:
                words[-1] = "|".join(action.choices)
            if action.default not in (None, False, [], argparse.SUPPRESS):
                words.append(f"= {action.default}")
            yield " ".join(filter(None, words))


if __name__ == "__main__":
    RECORD.write_text("".join(f"{line}\n" for line in lines()))
