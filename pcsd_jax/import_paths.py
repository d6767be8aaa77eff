"""Finds the objects that a config names by import path, such as environments, methods and advantages."""

import functools
import importlib
import importlib.util
import re
import sys
import zlib
from pathlib import Path
from types import ModuleType
from typing import Any

from pcsd_jax.errors import UserError
from pcsd_jax.paths import user_path
from pcsd_jax.sibling_modules import importing_from, sibling_modules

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
        raise UserError(f"{error.filename or file}, line {error.lineno}: {error.msg}. Mend that line.") from error
    except FileNotFoundError as error:
        raise UserError(
            f"{file.name} needs a file that is not there ({error}). Put it back. A relative path starts from the "
            "current folder; Path(__file__).parent is the script's own."
        ) from error
    return module
