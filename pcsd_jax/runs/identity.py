"""A run keeps a copy of each Python file of the user's that decides what it learns, and of the modules beside it.

The copies show whether the code was edited before a resume, and stand in for it wherever it is not to be found.
For `method`, code/method.py is the file, code/method/ has its modules, and code/method.json says where it was.
"""

import ast
import atexit
import contextlib
import copy
import dataclasses
import hashlib
import json
import logging
import shutil
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from etils import epath
from ml_collections import ConfigDict

from pcsd_jax.errors import user_path
from pcsd_jax.settings import flatten, override
from pcsd_jax.user_code import sibling_modules, source_file, split_paths

log = logging.getLogger(__name__)

CODE_FIELDS = ("method", "advantage", "env.dialogue", "dialogue.parser", "rollout.task_source")
REWARDS = "env.reward"  # It may hold several paths. Each counts as a field: env.reward.1, env.reward.2 and so on.


@dataclasses.dataclass(frozen=True)
class Code:
    field: str  # the config field that leads to it
    file: Path
    source: bytes
    module: str = ""  # its path from the folder of the field's file, or "" for that file itself

    @property
    def copy_name(self) -> str:
        """Where its copy is in a run's folder."""
        return _copy_name(self.field, self.module)

    def equals(self, source: bytes) -> bool:
        """Code may share a file with the config. An edit to `get_config` shows in the fields, so it does not count."""
        return source == self.source or _without_config(source) == _without_config(self.source)


def own_code(config: ConfigDict) -> list[Code]:
    """The files that the config leads to, as they are now. Built-in names and this package's modules are left out."""
    found = []
    for field, path in _import_paths(config).items():
        if file := source_file(path):
            found.append(Code(field, file, file.read_bytes()))
            # What lies beside an installed module is other people's code.
            if path.rpartition(":")[0].endswith(".py"):
                for module, source in sibling_modules(file.resolve()).items():
                    found.append(Code(field, module, source, module.relative_to(file.resolve().parent).as_posix()))
    return found


def files_to_keep(code: list[Code]) -> dict[str, bytes]:
    """The contents of a run's code/, by their names in the run's folder."""
    files = {item.copy_name: item.source for item in code}
    for item in code:
        if not item.module:
            modules = [other.module for other in code if other.field == item.field and other.module]
            files[_origin_name(item.field)] = json.dumps(
                {"file": str(item.file.resolve()), "modules": modules}
            ).encode()
    return files


def code_fingerprints(code: list[Code]) -> dict[str, str]:
    sources: dict[str, list[bytes]] = {}
    for item in code:
        sources.setdefault(f"{item.field}_{'modules' if item.module else 'code'}", []).append(item.source)
    return {name: hashlib.sha256(b"\0".join(parts)).hexdigest()[:16] for name, parts in sources.items()}


def with_stored_code(config: ConfigDict, trained: ConfigDict, run: epath.Path) -> ConfigDict:
    """A copy of `config` that names the run's copies in the place of code that has moved or been edited.

    `trained` is the run's own config. A field in which `config` differs from it is the user's choice, and stays.
    """
    config, code = copy.deepcopy(config), own_code(config)
    trained_paths, rewards = _import_paths(trained), _reward_paths(config)
    for field, path in _import_paths(config).items():
        if path != trained_paths.get(field) or not (run / _copy_name(field)).exists():
            continue
        source, _, name = path.rpartition(":")
        origin: dict[str, Any] = {"file": source if source.endswith(".py") else f"{field}.py", "modules": []}
        if (run / _origin_name(field)).exists():  # Runs of earlier releases have none.
            origin = json.loads((run / _origin_name(field)).read_bytes())
        stored = {module: (run / _copy_name(field, module)).read_bytes() for module in ("", *origin["modules"])}
        present = {item.module: item.source for item in code if item.field == field}
        if not stored.items() <= present.items():
            log.info("%s is missing here or was edited, so the run's copy of it is used: %s", source, run / "code")
            file = user_path(origin["file"])
            if not file.parent.is_dir():  # The project may have moved as a whole.
                file = source_file(path) or file
            replacement = f"{_stand_in(file.resolve(), stored)}:{name}"
            if field in rewards:
                rewards[field] = replacement
                with config.ignore_type():
                    config.env.reward = tuple(rewards.values()) if len(rewards) > 1 else replacement
            else:
                override(config, {field: replacement})
    return config


def _stand_in(file: Path, stored: Mapping[str, bytes]) -> Path:
    """The stored file in a temporary tree that looks like the real one: its stored modules, and links to all else.

    The tree has the folders above the file too, since a script may read ../data.
    """
    root = Path(tempfile.mkdtemp(prefix="pcsd-code-"))
    atexit.register(shutil.rmtree, root, ignore_errors=True)
    folder = root / file.parent.relative_to(file.anchor)
    for module, source in stored.items():
        written = folder / (module or file.name)
        written.parent.mkdir(parents=True, exist_ok=True)
        written.write_bytes(source)
    for part in [root, *filter(Path.is_dir, root.rglob("*"))]:
        for entry in (file.anchor / part.relative_to(root)).glob("*"):
            if entry.name != "__pycache__" and not (part / entry.name).exists():
                (part / entry.name).symlink_to(entry)
    return folder / file.name


def _copy_name(field: str, module: str = "") -> str:
    return f"code/{field}/{module}" if module else f"code/{field}.py"


def _origin_name(field: str) -> str:
    return f"code/{field}.json"


def _import_paths(config: ConfigDict) -> dict[str, str]:
    fields = flatten(config)
    paths = {name: fields.get(name, "") for name in CODE_FIELDS} | _reward_paths(config)
    return {name: path for name, path in paths.items() if ":" in path and not path.startswith("pcsd_jax.")}


def _reward_paths(config: ConfigDict) -> dict[str, str]:
    paths = flatten(config).get(REWARDS)
    paths = split_paths(paths) if isinstance(paths, str) else paths
    return {f"{REWARDS}.{n}": str(path) for n, path in enumerate(paths if isinstance(paths, list | tuple) else (), 1)}


def _without_config(source: bytes) -> list[bytes]:
    lines = source.splitlines()
    with contextlib.suppress(SyntaxError, ValueError):
        for node in reversed(ast.parse(source).body):
            if isinstance(node, ast.FunctionDef) and node.name == "get_config":
                del lines[node.lineno - 1 : node.end_lineno]
    return lines
