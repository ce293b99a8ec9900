"""The options of one `spawn`, checked."""

from __future__ import annotations

import math
import operator
import os
import shutil
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, TypedDict, TypeVar, cast

from shoal._client.markers import Each
from shoal._client.mesh import Mesh
from shoal._util.shapes import Shape, axes_of
from shoal._util.variable_names import MASKS

if TYPE_CHECKING:
    from shoal._venvs.spec import Environment

T = TypeVar("T")

Device = int | str  # a position among the host's GPUs, or a name

_LONGEST_NAME = 256
_LONGEST_VARIABLE = 32 * os.sysconf("SC_PAGESIZE") - 1  # what exec takes


class RayOptions(TypedDict, total=False):
    resources: Mapping[str, float]
    labels: Mapping[str, str]
    placement_group: Any
    bundles: Sequence[tuple[Any, int]]


class Options(TypedDict, total=False):
    name: str | None
    hosts: int | Literal["all"] | None
    ray: RayOptions | None
    gpus: int | Sequence[int | str] | None
    visible_gpus: Literal["own", "all"]
    threads: int | None
    env: Mapping[str, str | None] | None
    wrapper: Sequence[str] | None
    python: str | os.PathLike[str] | Environment | None
    preload: Sequence[str]
    beside: Mesh[Any] | None
    inside: Mesh[Any] | None


class Role(NamedTuple):
    name: str | None
    shape: dict[str, int]
    hosts: int | Literal["all"] | None
    ray: RayOptions
    gpus: int | list[tuple[Device, ...]] | None  # for each worker, or by rank
    sees_all_gpus: bool
    threads: int | None
    variables: list[dict[str, str | None]]  # by rank
    wrappers: list[list[str]]  # by rank
    python: str | Environment | None
    preload: tuple[str, ...]
    beside: Mesh[Any] | None
    inside: Mesh[Any] | None
    peers: Mapping[str, int] = {}  # of workers that join a mesh: how many it has already, by host
    following: int = 0  # of a pool's new member: how many more are about to be asked for

    @property
    def size(self) -> int:
        return math.prod(self.shape.values())


def role_of(shape: Shape, options: Options) -> Role:
    if unknown := options.keys() - Options.__annotations__.keys():
        raise TypeError(
            f"spawn() has no option {min(unknown)!r}. The constructor's arguments go in the second "
            f"parentheses; the first take {', '.join(Options.__annotations__)}"
        )
    axes = {_short(axis): size for axis, size in axes_of(shape).items()}
    size = math.prod(axes.values())
    if (visible := options.get("visible_gpus", "own")) not in ("own", "all"):
        raise ValueError(f"visible_gpus is 'own' or 'all', not {visible!r}")
    threads = options.get("threads")
    role = Role(
        name=checked_name(options.get("name")),
        shape=axes,
        hosts=_checked_hosts(options.get("hosts"), size),
        ray=_checked_ray(options.get("ray")),
        gpus=_checked_gpus(options.get("gpus"), size),
        sees_all_gpus=visible == "all",
        threads=None if threads is None else _whole_number("threads", threads, least=1),
        variables=_by_rank("env", options.get("env"), size, _checked_variables),
        wrappers=_by_rank("wrapper", options.get("wrapper"), size, _checked_wrapper),
        python=_checked_python(options.get("python")),
        preload=_checked_modules(options.get("preload")),
        beside=_checked_mesh("beside", options.get("beside")),
        inside=_checked_mesh("inside", options.get("inside")),
    )
    _refuse_conflicts(role, options)
    return role


def checked_name(name: object) -> str | None:
    if name is None:
        return None
    if not (isinstance(name, str) and name and name.isprintable()):
        raise ValueError(f"a name is a string of printable characters, not {name!r}")
    return _short(name)


def _short(name: str) -> str:
    if len(name) > _LONGEST_NAME:
        raise ValueError(
            f"a name has at most {_LONGEST_NAME} characters, and {name[:20] + '...'!r} has {len(name):,}"
        )
    return _plain(name)


def _refuse_conflicts(role: Role, options: Options) -> None:
    if (host := role.inside) is not None:
        given = {key for key, value in options.items() if value not in (None, "own", (), [], {})}
        if others := given - {"name", "inside"}:
            raise ValueError(
                f"a mesh inside '{host.name}' shares its processes, so it takes no {min(others)}="
            )
        if len(host) < host._whole:
            raise ValueError(f"inside= takes a whole mesh, and this is a slice of '{host.name}'")
        if role.size != len(host):
            raise ValueError(f"a mesh inside '{host.name}' must have its {len(host)} ranks, not {role.size}")
    if role.beside is not None and (role.hosts or role.ray):
        option = "hosts" if role.hosts else "ray"
        raise ValueError(f"a mesh beside '{role.beside.name}' is on its hosts, so it takes no {option}=")
    if "bundles" in role.ray:
        _check_bundles(role)
    if role.preload and any(role.wrappers):
        raise ValueError("preloaded workers are forks, which no wrapper can start; leave out one of the two")
    if role.gpus:
        refuse_masks(role)


def _check_bundles(role: Role) -> None:
    bundles = role.ray["bundles"]
    if not _is_list(bundles) or not all(
        _is_list(one) and len(one) == 2 and _is_whole(one[1]) for one in bundles
    ):
        raise TypeError(f"Ray's bundles are pairs of a placement group and an index, not {bundles!r}")
    if len(bundles) != role.size:
        raise ValueError(f"there are {len(bundles)} bundles, but the mesh has {role.size} ranks")
    if role.hosts or len(role.ray) > 1:
        raise ValueError("a mesh in bundles is where they are, so it takes no hosts=, nor more in ray=")
    if role.gpus not in (None, 0, 1):
        raise ValueError("a worker in a bundle has that bundle's one GPU, so gpus is 0 or 1")


def refuse_masks(role: Role) -> None:
    """Of a mesh with GPUs. Whether one beside another has any is known only once it is placed."""
    if masks := [mask for mask in MASKS if any(mask in some for some in role.variables)]:
        raise ValueError(
            f"env= sets {masks[0]}, which Shoal sets for a mesh with GPUs. "
            "Choose them with gpus=[...] and visible_gpus=, or give gpus=0"
        )


def _plain(text: str) -> str:
    """Without its class, if it is an enum's member."""
    return str.__str__(text)


def _is_whole(value: Any) -> bool:
    return not isinstance(value, bool) and hasattr(value, "__index__")


def _is_list(value: object) -> bool:
    return isinstance(value, Sequence) and not isinstance(value, str | bytes)


def _whole_number(option: str, value: Any, least: int) -> int:
    if not _is_whole(value) or value < least:
        raise ValueError(f"{option} is a whole number from {least} up, not {value!r}")
    return operator.index(value)


def _by_rank(option: str, value: object, size: int, check: Callable[[Any], T]) -> list[T]:
    if not isinstance(value, Each):
        return [check(value)] * size
    if len(value.values) != size:
        raise ValueError(f"{option}=each() has {len(value.values)} values, but the mesh has {size} ranks")
    return list(map(check, value.values))


def _checked_hosts(hosts: Any, size: int) -> int | Literal["all"] | None:
    if hosts is None:
        return None
    if isinstance(hosts, str) and hosts == "all":
        return "all"
    if not _is_whole(hosts) or not 1 <= hosts <= size:
        raise ValueError(f"hosts is 'all' or a number from 1 to the mesh's {size} ranks, not {hosts!r}")
    return operator.index(hosts)


def _checked_ray(options: Any) -> RayOptions:
    if options is None:
        return {}
    if not isinstance(options, Mapping) or options.keys() - RayOptions.__annotations__.keys():
        raise TypeError(f"ray is a dict of {', '.join(RayOptions.__annotations__)}, not {options!r}")

    def is_dict_of(key: str, is_right: Callable[[Any], bool]) -> bool:
        some = options.get(key, {})
        return isinstance(some, Mapping) and all(
            isinstance(name, str) and is_right(some[name]) for name in some
        )

    if not is_dict_of("resources", lambda amount: isinstance(amount, int | float) and 0 <= amount < math.inf):
        raise TypeError(f"Ray's resources map names to amounts for each worker, not {options['resources']!r}")
    if not is_dict_of("labels", lambda value: isinstance(value, str)):
        raise TypeError(f"Ray's labels map keys to strings, not {options['labels']!r}")
    return cast(RayOptions, dict(options))


def _checked_gpus(gpus: Any, size: int) -> int | list[tuple[Device, ...]] | None:
    if gpus is None:
        return None
    if isinstance(gpus, Each):
        return _by_rank("gpus", gpus, size, _checked_devices)
    if isinstance(gpus, float):
        raise ValueError(f"gpus is a whole number for each worker, not {gpus!r}; beside= shares GPUs")
    if not _is_list(gpus):
        return _whole_number("gpus", gpus, least=0)
    devices = _checked_devices(gpus)
    each, left = divmod(len(devices), size)
    if left:
        raise ValueError(f"{len(devices)} GPUs do not divide among {size} ranks; shoal.each() can share them")
    return [devices[rank * each : (rank + 1) * each] for rank in range(size)] if each else 0


def _checked_devices(devices: Any) -> tuple[Device, ...]:
    if not _is_list(devices):
        raise TypeError(f"gpus=each() takes a list of GPUs for each rank, not {devices!r}")
    return tuple(
        device if isinstance(device, str) else _whole_number("a GPU's position", device, least=0)
        for device in devices
    )


def _checked_variables(env: object) -> dict[str, str | None]:
    if env is None:
        return {}
    if not isinstance(env, Mapping):
        raise TypeError(f"env maps variables to their values; it cannot be a {type(env).__name__}")
    for name, value in env.items():
        if not isinstance(name, str) or not isinstance(value, str | None):
            raise TypeError(f"env holds strings, not {name!r}: {value!r}")
        if not name or "=" in name or "\0" in name + (value or ""):
            raise ValueError(f"{name!r}: {value!r} cannot be an environment variable")
        if (size := len(os.fsencode(f"{name}={value or ''}"))) > _LONGEST_VARIABLE:
            raise ValueError(
                f"the variable {name:.50} has {size:,} bytes, and Linux passes on at most "
                f"{_LONGEST_VARIABLE:,}. Give it to the constructor instead"
            )
    return dict(env)


def _checked_wrapper(words: Any) -> list[str]:
    if words is None:
        return []
    if not _is_list(words) or not all(isinstance(word, str | os.PathLike) for word in words):
        raise TypeError(f"wrapper is a list of a command's words, such as ['nsys', 'profile'], not {words!r}")
    if any("\0" in os.fspath(word) for word in words):
        raise ValueError(f"a command cannot hold a null character, as in {words!r}")
    return [os.fspath(word) for word in words]


def _checked_python(python: object) -> str | Environment | None:
    if python is None:
        return None
    if isinstance(python, str | os.PathLike):
        # Links are not followed, since a virtual environment's interpreter is one.
        path = os.path.expanduser(python)
        if found := shutil.which(os.path.join(path, "bin", "python")) or shutil.which(path):
            return os.path.abspath(found)
        raise ValueError(f"python={path!r} is neither an interpreter nor a virtual environment's folder")
    from shoal._venvs.spec import Environment

    if not isinstance(python, Environment):
        raise TypeError(f"python is an interpreter's path or a shoal.Environment, not {python!r}")
    return python


def _checked_modules(modules: Any) -> tuple[str, ...]:
    def is_module(name: object) -> bool:
        return isinstance(name, str) and all(map(str.isidentifier, name.split(".")))

    if modules is not None and not (_is_list(modules) and all(map(is_module, modules))):
        raise TypeError(f"preload is a list of modules' names, such as ['torch'], not {modules!r}")
    return tuple(map(_plain, modules or ()))


def _checked_mesh(option: str, mesh: object) -> Mesh[Any] | None:
    if mesh is not None and not isinstance(mesh, Mesh):
        raise TypeError(f"{option} takes a mesh, not a {type(mesh).__name__}")
    return mesh
