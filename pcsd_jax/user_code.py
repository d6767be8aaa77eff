"""Finds the objects that a config names, such as environments, methods and rewards."""

import ast
import contextlib
import functools
import importlib
import importlib.util
import re
import sys
import zlib
from collections.abc import Iterator, Mapping
from pathlib import Path
from types import ModuleType
from typing import Any

from pcsd_jax.errors import UserError, user_path

_added_folders: set[str] = set()
# A module's name → the file and the source that it stands for at present. Two folders may each have a helpers.py.
_known: dict[str, tuple[Path, bytes]] = {}


def sibling_modules(file: Path) -> dict[Path, bytes]:
    """The sources in the file's folder that its import statements reach, directly or through one another."""
    folder, found, unread = file.parent, {}, [file]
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


@contextlib.contextmanager
def importing_from(folder: Path, modules: Mapping[Path, bytes]) -> Iterator[None]:
    """Imports in the block find the folder's `modules` first.

    Afterwards the folder comes behind the installed packages. So a function can still import from it when it is
    called, but a config named alfworld.py does not hide the package of that name.
    """
    _forget_outdated(folder, modules)
    if str(folder) not in sys.path:
        _added_folders.add(str(folder))
    if str(folder) in _added_folders:
        others = [entry for entry in sys.path if entry != str(folder)]
        sys.path[:] = sorted([str(folder), *others], key=lambda entry: entry in _added_folders)
    first = [str(folder)] if modules else []
    sys.path[:0] = first
    try:
        yield
    finally:
        for entry in first:
            sys.path.remove(entry)


def _forget_outdated(folder: Path, modules: Mapping[Path, bytes]) -> None:
    """If one of the modules was edited, or was imported from another folder, all are imported anew."""
    importlib.invalidate_caches()
    current = {}
    for file, source in modules.items():
        name = ".".join(file.relative_to(folder).with_suffix("").parts).removesuffix(".__init__")
        # A library that is already imported under this name is in use, and must stay.
        if name in _known or name not in sys.modules or getattr(sys.modules[name], "__file__", "") == str(file):
            current[name] = (file, source)
    if any(_known.get(name, module) != module for name, module in current.items()):
        packages = {name.partition(".")[0] for name in current}
        for name in [name for name in sys.modules if name.partition(".")[0] in packages]:
            del sys.modules[name]
    _known.update(current)


def _imported_names(file: Path, folder: Path) -> Iterator[list[str]]:
    """The parts of each dotted name that may be a module. `from a import b` gives a.b."""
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


_BUNDLED_CONFIGS = Path(__file__).with_name("configs").resolve()


def import_object(path: str) -> Any:
    """The object that `package.module:name` or `some/file.py:name` names."""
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
    """Import paths between commas, as a flag gives them, with or without a tuple's brackets and quotes."""
    parts = re.findall(r""".*?:\w+['"\s]*,|.+""", text)  # A comma before the colon is in a folder's name.
    return [path for part in parts if (path := part.strip(" ,()[]'\""))]


def source_file(path: str) -> Path | None:
    """The Python file that an import path leads to, or None if there is none on this machine."""
    source = path.rpartition(":")[0]
    if not source.endswith(".py"):
        try:
            spec = importlib.util.find_spec(source)
        except (ImportError, ValueError):
            return None
        source = (spec and spec.origin) or ""
    file = user_path(source)
    return file if file.suffix == ".py" and file.is_file() else None


def import_file(file: Path) -> ModuleType:
    """Runs a Python file as a module. It runs again only after an edit to it or its modules, as in a notebook."""
    if not file.is_file():
        raise UserError(f"There is no file {file}. Check the path, which starts from the current folder.")
    if file.is_relative_to(_BUNDLED_CONFIGS):
        return _run_as_module(file, file.read_bytes())
    modules = sibling_modules(file)
    with importing_from(file.parent, modules):
        return _run_as_module(file, file.read_bytes(), *modules.values())


@functools.cache
def _run_as_module(file: Path, source: bytes, *module_sources: bytes) -> ModuleType:
    """`module_sources` serve only as the cache's key."""
    name = f"{file.stem}_{zlib.crc32(bytes(file)):08x}"  # Files in different folders may share a stem.
    spec = importlib.util.spec_from_file_location(name, file)
    if spec is None or file.suffix != ".py":
        raise UserError(f"{file} is not a Python file. Give one whose name ends in .py.")
    module = importlib.util.module_from_spec(spec)
    sys.modules[name] = module  # Dataclasses and pickle look for a class's module there.
    try:
        exec(compile(source, file, "exec"), vars(module))
    except SyntaxError as error:
        raise UserError(f"{error.filename or file}, line {error.lineno}: {error.msg}. Fix that line.") from error
    except FileNotFoundError as error:
        raise UserError(
            f"{file.name} needs a file that is not there ({error}). Put it back. A relative path starts from the "
            "current folder; Path(__file__).parent is the script's own."
        ) from error
    return module
