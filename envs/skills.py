"""The skills that the teacher reads: general rules, and a procedure for each type of task."""

import dataclasses
import re
from collections.abc import Mapping
from pathlib import Path, PurePosixPath
from typing import Any, Self

from pcsd_jax.envs.protocol import Task
from pcsd_jax.envs.text_files import read_json_object, read_text
from pcsd_jax.errors import UserError
from pcsd_jax.paths import user_path

MAPPING_FILE = "skill_mapping.json"
_GENERAL = "general_skills"
_OTHER = "other"


@dataclasses.dataclass(frozen=True)
class SkillLibrary:
    mapping_file: Path
    general: str
    by_type: Mapping[str, str]  # a type, or the start of one → its procedure
    by_keywords: tuple[tuple[re.Pattern[str], str], ...]  # the first match wins
    other: str | None  # for a task whose text has none of the keywords

    @classmethod
    def load(cls, folder: str | Path) -> Self:
        """Reads and checks the whole folder."""
        path = user_path(folder) / MAPPING_FILE
        if not path.is_file():
            raise UserError(f"There is no {MAPPING_FILE} in {folder}. Name a folder that holds a skill library.")
        mapping = read_json_object(path, "skill mapping")
        files = _section(path, mapping, "skill_files", str)
        types = _section(path, mapping, "task_to_skill", str)
        keywords = _section(path, mapping, "task_keywords", list) if mapping.get("task_keywords") else {}

        texts = {name: _read_skill(path, file) for name, file in files.items()}
        if _GENERAL not in texts:
            raise UserError(f'{path} has no "{_GENERAL}" under "skill_files". Add it; its file may be empty.')
        general, texts[_GENERAL] = texts[_GENERAL], ""  # a type may ask for the general rules alone

        def procedure(task_type: str) -> str:
            name = types.get(task_type, task_type)
            if name not in texts:
                raise UserError(f'{path} refers to the skill {name!r}, which "skill_files" lacks. Add it there.')
            return texts[name]

        return cls(
            mapping_file=path,
            general=general,
            by_type={task_type: procedure(task_type) for task_type in types},
            by_keywords=tuple(
                (_any_whole_word(path, words), procedure(task_type)) for task_type, words in keywords.items() if words
            ),
            other=procedure(_OTHER) if keywords and (_OTHER in types or _OTHER in texts) else None,
        )

    def for_task(self, task: Task) -> str:
        """The general rules and the task's procedure, joined by a blank line."""
        return "\n\n".join(text for text in (self.general, self._procedure(task)) if text)

    def _procedure(self, task: Task) -> str:
        if prefixes := [key for key in self.by_type if task.type.startswith(key)]:
            return self.by_type[max(prefixes, key=len)]
        for pattern, text in self.by_keywords:
            if pattern.search(task.text):
                return text
        if task.text and self.other is not None:
            return self.other
        raise UserError(
            f"{self.mapping_file} has no skills for the task type {task.type!r} (task {task.id}). "
            'Add the type under "task_to_skill".'
        )


def _section(path: Path, mapping: Mapping[str, Any], name: str, value_type: type) -> dict[str, Any]:
    section = mapping.get(name)
    if not isinstance(section, dict):
        raise UserError(f'{path} has no object ({{...}}) under "{name}". Add one.')
    for key, value in section.items():
        if not key or not isinstance(value, value_type):
            expected = "a list of words" if value_type is list else "a string"
            raise UserError(f'{path} has a bad entry {key!r} under "{name}". Give it a name and {expected}.')
    return section


def _read_skill(mapping_file: Path, file: str) -> str:
    relative = PurePosixPath(file.replace("\\", "/"))
    if relative.is_absolute() or ".." in relative.parts:
        raise UserError(f"{mapping_file} names {file!r}, which is outside its folder. Move the file inside.")
    return read_text(mapping_file.parent / relative, "skill file").strip()


def _any_whole_word(mapping_file: Path, words: list[Any]) -> re.Pattern[str]:
    for word in words:
        if not isinstance(word, str) or not word.strip():
            raise UserError(f'{mapping_file} has {word!r} under "task_keywords". Put a word in its place.')
    choices = "|".join(re.escape(word.strip()) for word in words)
    return re.compile(rf"(?<!\w)(?:{choices})(?!\w)", re.IGNORECASE)
