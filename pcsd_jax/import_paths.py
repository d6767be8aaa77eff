"""Finds the objects that a config names: environments, methods and advantages."""

import functools
import importlib
import importlib.util
import sys
import zlib
from pathlib import Path
from types import ModuleType
from typing import Any

from pcsd_jax.errors import UserError


def import_object(path: str) -> Any:
    """The object that `package.module:name` or `some/file.py:name` names."""
    source, _, name = path.rpartition(":")
    if not source or not name:
        raise UserError(f"{path!r} is not an import path. Write package.module:name or file.py:name.")
    try:
        is_file = source.endswith(".py")
        module = import_file(Path(source).resolve()) if is_file else importlib.import_module(source)
    except ImportError as error:
        raise UserError(f"Cannot import {path!r}: {error}. Install it, or write file.py:{name}.") from error
    if not hasattr(module, name):
        raise UserError(f"{source} defines no {name!r}. Check the name after the colon in {path!r}.")
    return getattr(module, name)


@functools.cache
def import_file(file: Path) -> ModuleType:
    """Runs a Python file as a module, once."""
    if not file.is_file():
        raise UserError(f"There is no file {file}. Check the path, which starts from the current folder.")
    name = f"{file.stem}_{zlib.crc32(bytes(file)):08x}"
    spec = importlib.util.spec_from_file_location(name, file)
    if spec is None or spec.loader is None:
        raise UserError(f"{file} is not a Python file. Give one whose name ends in .py.")
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    try:
        spec.loader.exec_module(module)
    except SyntaxError as error:
        raise UserError(f"{file}, line {error.lineno}: {error.msg}. Mend that line.") from error
    return module
