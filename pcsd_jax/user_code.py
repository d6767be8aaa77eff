"""Finds the objects that a config names, such as environments, methods and rewards, and names those that it holds.

A name is `package.module:name`, `some/file.py:name`, or `<memory HASH>:name` for an object that has no file.
"""

import ast
import dataclasses
import functools
import hashlib
import importlib
import importlib.machinery
import importlib.util
import json
import multiprocessing.reduction
import os
import pickle
import re
import site
import sys
import sysconfig
import types
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import cloudpickle

from pcsd_jax.errors import UserError, gist, user_path

IN_MEMORY = "<memory "
BUNDLED_CONFIGS = Path(__file__).with_name("configs").resolve()
_LIBRARY_FOLDERS = (sysconfig.get_path("stdlib"), *site.getsitepackages(), site.getusersitepackages())

_objects: dict[str, Any] = {}  # The objects without a file, by their names.
_pickles: dict[str, bytes] = {}  # Those of them that an actor may need.
_siblings: dict[str, tuple[Path, bytes]] = {}  # The file and the source of each module that a user's file has imported.


def import_object(path: str) -> Any:
    if is_in_memory(path):
        if path not in _objects and path not in _pickles:
            raise UserError(
                f"The run was given {path.rpartition(':')[2]} from a notebook or a script, and this process does not "
                "have it. Define it again, and pass it in the config or in `overrides`."
            )
        return _objects[path] if path in _objects else pickle.loads(_pickles[path])
    source, _, name = path.rpartition(":")
    if not source or not name:
        raise UserError(f"{path!r} is not an import path. Write package.module:name or file.py:name.")
    is_file = source.endswith(".py")
    try:
        module = import_file(user_path(source).resolve()) if is_file else importlib.import_module(source)
    except ImportError as error:
        advice = f"put it beside {source}" if is_file else f"write file.py:{name}"
        raise UserError(f"Cannot import {path!r}: {error}. Install it, or {advice}.") from error
    if not hasattr(module, name):
        raise UserError(f"{source} defines no {name!r}. Check the name after the colon in {path!r}.")
    return getattr(module, name)


def split_paths(text: str) -> list[str]:
    """Splits import paths at commas, as a flag gives them, with or without a tuple's brackets and quotes."""
    parts = re.findall(r""".*?:\w+['"\s]*,|.+""", text)  # A comma before the colon is in a folder's name.
    return [path for part in parts if (path := part.strip(" ,()[]'\""))]


def source_file(path: str) -> Path | None:
    """Returns the Python file that an import path leads to, or None if this machine has none."""
    source = path.rpartition(":")[0]
    if not source.endswith(".py"):
        try:
            spec = importlib.util.find_spec(source)
        except (ImportError, ValueError):
            return None
        source = (spec and spec.origin) or ""
    file = user_path(source)
    return file if file.suffix == ".py" and file.is_file() else None


# Files.


def import_file(file: Path) -> types.ModuleType:
    """Runs a Python file once, with the modules beside it importable, as they are for a script."""
    if not file.is_file() or file.suffix != ".py":
        raise UserError(f"There is no Python file {file}. Check the path, which starts from the current folder.")
    if file.is_relative_to(BUNDLED_CONFIGS):
        parts = file.relative_to(BUNDLED_CONFIGS).with_suffix("").parts
        return importlib.import_module(".".join(["pcsd_jax.configs", *parts]))
    siblings = sibling_modules(file)
    _check_siblings(file.parent, siblings)
    if getattr(sys.modules.get(file.stem), "__file__", None) == str(file):  # The user has imported it already.
        return sys.modules[file.stem]
    if str(file.parent) not in sys.path:
        sys.path.append(str(file.parent))
    # The folder comes first only for now, so that a config named alfworld.py does not hide the package of that name.
    first = [str(file.parent)] if siblings else []
    sys.path[:0] = first
    try:
        return importlib.import_module(f"{__name__}.{bytes(file).hex()}_{zlib.crc32(file.read_bytes())}")
    except SyntaxError as error:
        raise UserError(f"{error.filename or file}, line {error.lineno}: {error.msg}. Fix that line.") from error
    finally:
        for folder in first:
            sys.path.remove(folder)


class _UserFiles(importlib.machinery.SourceFileLoader):
    """Imports a user's file as a submodule of this module, under a name that spells out its path.

    Files in different folders may then share a name, and a child process can import a function that it is sent.
    """

    @classmethod
    def find_spec(cls, name: str, *_: Any) -> importlib.machinery.ModuleSpec | None:
        if not (match := re.fullmatch(rf"{re.escape(__name__)}\.([0-9a-f]+)_\d+", name)):
            return None
        file = Path(os.fsdecode(bytes.fromhex(match[1])))
        return importlib.util.spec_from_file_location(
            name, file, loader=cls(name, str(file)), submodule_search_locations=[str(file.parent)]
        )

    def get_code(self, name: str) -> types.CodeType:  # A script has no cached bytecode, which could be out of date.
        return self.source_to_code(self.get_data(self.path), self.path)


__path__: list[str] = []  # Python looks for submodules only in a module that has this.
sys.meta_path.append(_UserFiles)


def sibling_modules(file: Path, as_module: bool = False) -> dict[Path, bytes]:
    """Returns the user's sources that a file's import statements reach, directly or through one another.

    They are looked for in its folder or, `as_module`, in the one that holds its outermost package.
    """
    folder, found, unread = file.parent, {}, [file]
    if as_module and str(file).startswith(_LIBRARY_FOLDERS):
        return {}
    while as_module and (folder / "__init__.py").is_file():
        folder = folder.parent
    while unread:
        for name in _imported_names(unread.pop(), folder):
            if name[0] in (file.stem, "pcsd_jax"):  # A file that imports its own name means an installed package.
                continue
            for place in (folder.joinpath(*name[: depth + 1]) for depth in range(len(name))):
                module = next(filter(Path.is_file, (place / "__init__.py", place.with_suffix(".py"))), None)
                if module and module not in found:
                    found[module] = module.read_bytes()
                    unread.append(module)
    return found


def _imported_names(file: Path, folder: Path) -> Iterator[list[str]]:
    """Yields the parts of each dotted name that may be a module. `from a import b` gives a.b."""
    try:
        nodes = ast.walk(ast.parse(file.read_bytes()))
    except (SyntaxError, ValueError):  # Importing the file will name the line.
        return
    for node in nodes:
        if isinstance(node, ast.Import):
            yield from (alias.name.split(".") for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            package = file.relative_to(folder).parts[: -node.level] if node.level else ()
            parent = [*package, *(node.module.split(".") if node.module else ())]
            yield from ([*parent, alias.name] for alias in node.names)


def _check_siblings(folder: Path, siblings: dict[Path, bytes]) -> None:
    """Python imports a name only once, so a file could otherwise get an old or a foreign module unnoticed."""
    for file, source in siblings.items():
        name = ".".join(file.relative_to(folder).with_suffix("").parts).removesuffix(".__init__")
        if name in sys.modules and (known := _siblings.get(name, (file, source))) != (file, source):
            fix = "was edited since. Restart Python" if known[0] == file else f"hides {file}. Rename one of them"
            raise UserError(f"This process has imported {known[0]}, which {fix}.")
        _siblings[name] = file, source


# Objects.


def name_object(value: Any, field: str, is_data: bool = False) -> str:
    """Returns a name by which `import_object` finds what a config's field holds."""
    if not is_data:
        home: Any = sys.modules.get(getattr(value, "__module__", ""))
        for module in (home, *_users_modules()):
            if file := _file_of(module):
                for name in (name for name, member in vars(module).items() if member is value):
                    is_in_package = Path(file).with_name("__init__.py").exists() and __name__ not in module.__name__
                    return f"{module.__name__ if is_in_package or _is_library(module) else file}:{name}"
    # A datasets.Dataset has a hash of its own, and a list of rows is hashed as it prints.
    content = getattr(value, "_fingerprint", value) if is_data else field + _describe(value, {})
    digest = hashlib.sha256(f"{content}".encode(errors="backslashreplace")).hexdigest()[:12]
    function = value.func if isinstance(value, functools.partial) else value
    name = re.sub(r"\W", "", getattr(function, "__name__", type(function).__name__))
    path = f"{IN_MEMORY}{digest}>:{name}"
    _objects[path] = value
    return path


def is_in_memory(path: str) -> bool:
    return path.startswith(IN_MEMORY)


def share_with_actors(path: str) -> None:
    """Pickles an object without a file now, so that one which cannot be sent is refused before any actor starts."""
    if is_in_memory(path) and path in _objects:
        try:
            _pickles[path] = cloudpickle.dumps(_objects[path])
        except (pickle.PicklingError, TypeError) as error:
            raise UserError(
                f"{path.rpartition(':')[2]} cannot be sent to the actors' processes ({gist(error)}). Let it make its "
                "clients and open its files when it is called, or put it in a file."
            ) from error


def objects_for_actors() -> bytes:
    return pickle.dumps(_pickles)


def receive_objects(sent: bytes) -> None:
    """Runs in an actor, whose main module is not the user's. Their functions reach its child processes by value."""

    def by_value(pickler: Any, value: Any) -> Any:
        is_from_main = isinstance(value, type | types.FunctionType) and value.__module__ == "__main__"
        return (pickle.loads, (cloudpickle.dumps(value),)) if is_from_main else NotImplemented

    _pickles.update(pickle.loads(sent))
    multiprocessing.reduction.ForkingPickler.reducer_override = by_value  # type: ignore[method-assign]


def _file_of(module: Any) -> str | None:
    """A script's own module does not count, because importing its file would run the script again."""
    return None if module is None or module.__name__ == "__main__" else vars(module).get("__file__")


def _is_library(module: Any) -> bool:
    is_ours = module.__name__.startswith("pcsd_jax.") and not module.__name__.startswith(f"{__name__}.")
    return is_ours or (_file_of(module) or "").startswith(_LIBRARY_FOLDERS) or module.__name__ == "builtins"


def _users_modules() -> list[Any]:
    return [x for x in list(sys.modules.values()) if type(x) is types.ModuleType and not _is_library(x)]


def _describe(value: Any, described: dict[int, tuple[Any, str]]) -> str:
    """Describes an object's code and the values that it uses, alike in every process and in every cell.

    `described` holds each object that was met before, by its id, so that shared and circular parts are walked once.
    """
    if isinstance(value, str | bytes | int | float | None):
        return repr(value)
    if id(value) not in described:
        described[id(value)] = value, "a circle"
        text = _contents(value, lambda *parts: f"({','.join(_describe(part, described) for part in parts)})")
        described[id(value)] = value, hashlib.sha256(text.encode(errors="backslashreplace")).hexdigest()
    return described[id(value)][1]


def _contents(value: Any, parts: Callable[..., str]) -> str:
    kind = value if isinstance(value, type | types.FunctionType) else type(value)
    is_users = not _is_library(sys.modules.get(kind.__module__, sys.modules["__main__"]))
    match value:
        case list() | tuple():
            return parts(*value)
        case dict() | types.MappingProxyType():
            return parts(*value.items())
        case set() | frozenset():
            return parts(*sorted(map(parts, value)))
        case types.ModuleType() if _is_library(value) or not _file_of(value):
            return value.__name__
        case types.ModuleType():
            file = Path(str(value.__file__))
            return parts(file.read_bytes(), *sibling_modules(file, as_module=True).values())
        case types.CodeType():
            return parts(value.co_code, value.co_names, value.co_varnames, value.co_consts)
        case types.FunctionType():
            closure = [cell.cell_contents for cell in value.__closure__ or ()]
            if not is_users:
                return parts(value.__qualname__, closure)
            used = {name: value.__globals__[name] for name in _names_in(value.__code__) if name in value.__globals__}
            return parts(value.__code__, value.__defaults__, value.__kwdefaults__, closure, used)
        case types.MethodType():
            return parts(value.__func__, value.__self__)
        case functools.partial():
            return parts(value.func, value.args, value.keywords)
        case staticmethod() | classmethod():
            return parts(value.__func__)
        case property():
            return parts(value.fget)
        case type() if is_users:
            own = {name: x for name, x in vars(value).items() if not name.startswith("__") or callable(x)}
            return parts(value.__bases__, own)
    # A library's other objects, such as a client, hold sockets and counters that differ from process to process.
    holds_settings = is_users or callable(value) or dataclasses.is_dataclass(value)
    if holds_settings and hasattr(value, "__dict__") and not isinstance(value, type):
        return parts(kind, getattr(value, "__wrapped__", None), vars(value))
    if hasattr(value, "tobytes") and not isinstance(value, type):  # An array's repr leaves out most of its numbers.
        return hashlib.sha256(value.tobytes()).hexdigest()
    return re.sub(r" at 0x\w+", "", repr(value))


def _names_in(code: types.CodeType) -> list[str]:
    inner = (_names_in(constant) for constant in code.co_consts if isinstance(constant, types.CodeType))
    return sorted({*code.co_names}.union(*inner))


def encode_state(state: Any, owner: str) -> str:
    """Returns a method's or a task source's state as JSON. It passes through that in every update, as in a resume."""

    def check_keys(part: Any) -> None:  # JSON makes text of any key, so what was stored under a number would be missed.
        if isinstance(part, dict) and (others := [key for key in part if not isinstance(key, str)]):
            raise TypeError(f"the key {others[0]!r} would come back as text")
        for inner in part.values() if isinstance(part, dict) else part if isinstance(part, list | tuple) else ():
            check_keys(inner)

    try:
        check_keys(state)
        return json.dumps(state, default=lambda array: array.tolist())
    except (AttributeError, TypeError, ValueError) as error:
        raise UserError(
            f"The state of {owner} cannot be saved: {error}. Use dictionaries with strings as keys, lists, strings, "
            "numbers and arrays."
        ) from error
