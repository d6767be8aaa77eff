"""Lets a user's file import the modules beside it, as a script does."""

import ast
import contextlib
import importlib
import sys
from collections.abc import Iterator, Mapping
from pathlib import Path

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
