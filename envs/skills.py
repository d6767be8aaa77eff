"""The skills that the teacher reads: general rules, and a procedure for each type of task."""

import collections
import dataclasses
import functools
import re
from collections.abc import Iterable, Mapping
from pathlib import Path, PurePosixPath
from typing import Any, Self

from pcsd_jax.envs.protocol import Task
from pcsd_jax.envs.text_files import read_json_object, read_text
from pcsd_jax.errors import UserError, user_path

MAPPING_FILE = "skill_mapping.json"
_GENERAL = "general_skills"
_OTHER = "other"  # SDAR's name for the skill of tasks whose text has none of the keywords.
_ANY_TYPE = "*"
# SDAR's libraries for Search-QA are keyed by four kinds of question, which mostly follow from the question's source.
_DIRECT, _ATTRIBUTE = "direct_retrieval", "entity_attribute_lookup"
_QUESTION_KINDS = {_DIRECT, _ATTRIBUTE, "multi_hop_reasoning", "compare"}
_KIND_OF_SOURCE = {"nq": _DIRECT, "triviaqa": _DIRECT, "popqa": _ATTRIBUTE, "hotpotqa": "multi_hop_reasoning"}
_COMPARISON = re.compile(r"\bwhich\b.*\bor\b", re.IGNORECASE | re.DOTALL)


@dataclasses.dataclass(frozen=True)
class SkillLibrary:
    """The texts of a skill folder, and the rules that choose a procedure for a task."""

    mapping_file: Path
    general: str  # The rules that every task gets.
    by_type: Mapping[str, str]  # A task type, or the start of one → its procedure.
    by_keywords: tuple[tuple[tuple[str, ...], str], ...]  # Keywords and their procedure, in the order they are tried.
    other: str | None  # The procedure for a task whose text has none of the keywords.
    names: Mapping[str, str] = dataclasses.field(default_factory=dict)  # A procedure → its name in the mapping file.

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

        procedures = {name: _read_skill(path, file) for name, file in files.items()}
        if _GENERAL not in procedures:
            raise UserError(f'{path} has no "{_GENERAL}" under "skill_files". Add it; its file may be empty.')
        general = procedures[_GENERAL]
        # A type that is mapped to the general rules gets them once, with no procedure after them.
        procedures[_GENERAL] = ""

        def procedure(task_type: str) -> str:
            name = types.get(task_type, task_type)
            if name not in procedures:
                raise UserError(f'{path} refers to the skill {name!r}, which "skill_files" lacks. Add it there.')
            return procedures[name]

        has_other = bool(keywords) and (_OTHER in types or _OTHER in procedures)
        return cls(
            mapping_file=path,
            general=general,
            by_type={task_type: procedure(task_type) for task_type in types},
            by_keywords=tuple(
                (_keywords(path, phrases), procedure(task_type)) for task_type, phrases in keywords.items() if phrases
            ),
            other=procedure(_OTHER) if has_other else None,
            names={text: name for name, text in procedures.items() if text},
        )

    def for_task(self, task: Task) -> str:
        """Returns the general rules and the task's procedure, joined by a blank line."""
        return _joined(self.general, self._procedure(task))

    def tasks_per_skill(self, tasks: Iterable[Task]) -> dict[str, int]:
        """Counts the tasks that each skill serves, by its name. A skill that serves none is listed with 0.

        Tasks that get no procedure, only the general rules, are counted under "general_skills".
        """
        counts = collections.Counter(
            self.names.get(self._procedure(task), _GENERAL) for task in tasks if not task.privileged
        )
        return dict.fromkeys(self.names.values(), 0) | dict(counts)

    def _procedure(self, task: Task) -> str:
        if prefixes := [key for key in self.by_type if task.type.startswith(key)]:
            return self.by_type[max(prefixes, key=len)]
        # One of the kinds alone, such as "compare", may be a type of any environment.
        if _ANY_TYPE not in self.by_type and self.by_type.keys() >= _QUESTION_KINDS:
            kind = "compare" if _COMPARISON.search(task.text) else "multi_hop_reasoning"
            return self.by_type[_KIND_OF_SOURCE.get(task.type, kind)]
        if self.by_keywords and (procedure := self._by_keyword(task.text)) is not None:
            return procedure
        if task.text and self.other is not None:
            return self.other
        if _ANY_TYPE in self.by_type:
            return self.by_type[_ANY_TYPE]
        raise UserError(
            f"{self.mapping_file} has no skills for the task type {task.type!r} (task {task.id}). "
            f'Add the type under "task_to_skill", or add "{_ANY_TYPE}" there for all other types.'
        )

    def _by_keyword(self, text: str) -> str | None:
        """A shared stem is weaker evidence than the word itself, since "short" need not be about "shorts"."""
        for pattern, searched in ((_plural_pattern, _words(text)), (_stem_pattern, _stems(text))):
            for keywords, procedure in self.by_keywords:
                if pattern(keywords).search(searched):
                    return procedure
        return None


def skills_for(task: Task, library: SkillLibrary | None) -> str:
    """Returns what the teacher reads: the task's own privileged text, else its skills in the library, else nothing."""
    return task.privileged or (library.for_task(task) if library else "")


@functools.lru_cache(maxsize=1024)
def _joined(general: str, procedure: str) -> str:
    """The cache lets 170,000 tasks share a few strings, where each would have its own copy."""
    return "\n\n".join(text for text in (general, procedure) if text)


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


def _keywords(mapping_file: Path, phrases: list[Any]) -> tuple[str, ...]:
    for phrase in phrases:
        if not isinstance(phrase, str) or not _words(phrase).strip():
            raise UserError(f'{mapping_file} has {phrase!r} under "task_keywords". Put a word in its place.')
    return tuple(phrases)


def _words(text: str) -> str:
    """Puts spaces round each word or symbol, so that "c++" can be a keyword. Case, hyphens and "'s" are dropped."""
    text = re.sub(r"(?<=\w)['’]s\b", "", text.lower())
    return " ".join(["", *re.findall(r"[^\W_]+|[^\w\s'’\-‐‑]", text), ""])


def _stems(text: str) -> str:
    return " ".join(map(_stem, _words(text).split(" ")))


@functools.lru_cache(maxsize=2**16)
def _stem(word: str) -> str:
    # NLTK takes a second to import, and most skill libraries have no keywords.
    from nltk.stem.porter import PorterStemmer

    return PorterStemmer().stem(word)


@functools.cache
def _plural_pattern(keywords: tuple[str, ...]) -> re.Pattern[str]:
    """Matches any of the keywords, with each of its words as it is written or in a regular plural."""

    def forms(word: str) -> str:
        plural = re.sub("(?<=[^aeiou])y$", "ie", word) + ("es" if word.endswith(("s", "x", "z", "ch", "sh")) else "s")
        return f"(?:{re.escape(word)}|{re.escape(plural)})"

    return re.compile("|".join(f" {' '.join(map(forms, _words(keyword).split()))} " for keyword in keywords))


@functools.cache
def _stem_pattern(keywords: tuple[str, ...]) -> re.Pattern[str]:
    return re.compile("|".join(re.escape(_stems(keyword)) for keyword in keywords))
