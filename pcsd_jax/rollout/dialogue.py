"""Turns an episode's turns into a prompt, and a reply into an action. docs/dialogue.md describes the two dialogues."""

import bisect
import copy
import dataclasses
import functools
import hashlib
import heapq
import json
import logging
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
from ml_collections import ConfigDict
from tqdm.auto import tqdm

from pcsd_jax.envs.prompts import (
    History,
    ReferenceLayout,
    Template,
    ends_in_reasoning,
    observations_and_actions,
    parse_response,
)
from pcsd_jax.envs.protocol import Call, EpisodeFailed, Observation, Prompt, PromptTooLong, Task
from pcsd_jax.envs.text_files import read_text
from pcsd_jax.episodes import Turn
from pcsd_jax.errors import UserError
from pcsd_jax.model.chat import Chat
from pcsd_jax.model.chat_template import Messages, Tools
from pcsd_jax.user_code import import_object

# The config fields that can name a template.
LATER, FIRST, FOLLOW_UP = "env.template", "dialogue.first_template", "dialogue.follow_up_template"
ELLIPSIS = " ... "
CHECKED_AHEAD = 10_000  # So many of the longest task prompts are measured at the start, and any other when played.
_SPARE_TOKENS = 8  # Tokens may split differently where two texts meet.
_ACTIONS = "Admissible actions:\n{admissible}"
_TAGS = "Reason inside <think></think>, then give one action inside <action></action>."

log = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class PromptFormat:
    """The texts of a dialogue and its parser. Each comes from the config if that sets it, else from the environment."""

    texts: Mapping[str, str]  # The text of each template that is in use, as it was saved, by its config field.
    templates: Mapping[str, Template]
    format_history: Callable[..., str]
    reference: ReferenceLayout | None
    system_prompt: str
    tools: Tools
    stop_strings: tuple[str, ...]
    parser: Callable[[str], tuple[str, bool]] | None  # None stands for `parse_response`.

    def message(self, steps: int, history: History, now: Observation) -> str:
        """Writes a whole prompt's message: every one in `rebuilt`, and the first in `chat`."""
        if self.reference:
            values = self.reference.values(steps, history, now)
            message = self.templates[LATER].fill(values)
            is_shown = history and len(message) <= self.reference.max_characters
            return message if is_shown else self.templates[FIRST].fill(values)
        template = self.templates.get(FIRST if steps == 0 and FIRST in self.templates else LATER)
        paragraphs = {
            "{task}": now.goal,
            "Your last steps:\n{history}": history,
            "{observation}": now.text,
            _ACTIONS: now.admissible,
            _TAGS: self.parser is None,  # An environment with a parser of its own says in its goal how to reply.
        }
        return _render(template or self._default_template(paragraphs), steps, history, now).strip()

    def follow_up(self, steps: int, now: Observation) -> str:
        """Writes a later message of a chat."""
        if FOLLOW_UP in self.templates:
            return _render(self.templates[FOLLOW_UP], steps, [], now).strip()
        paragraphs = {"{observation}": True, _ACTIONS: now.admissible and self._shows("admissible")}
        return _render(self._default_template(paragraphs), steps, [], now)

    @property
    def least_history(self) -> int:
        """It is 1 if only the history shows the current observation, and otherwise 0."""
        return int(not self._shows("observation"))

    @property
    def fingerprint(self) -> str:
        """It changes when a text that the model reads does."""
        parts = [*self.texts.values(), *filter(None, (self.system_prompt, self.tools, self.stop_strings))]
        content = parts[0] if len(parts) == 1 else parts  # Stored runs hold a lone template's own digest.
        return hashlib.sha256(json.dumps(content).encode()).hexdigest()[:16]

    def record(self) -> dict[str, Any]:
        """Returns the texts as JSON. A run stores them, so that an export needs no environment."""
        return {"templates": self.texts} | {x: getattr(self, x) for x in ("system_prompt", "stop_strings", "tools")}

    def _shows(self, slot: str) -> bool:
        return bool(self.reference) or LATER not in self.templates or slot in self.templates[LATER].slots

    def _default_template(self, paragraphs: Mapping[str, object]) -> Template:
        """Joins those paragraphs that have something to show."""
        return Template("\n\n".join(text for text, content in paragraphs.items() if content), self.format_history)


def _render(template: Template, steps: int, history: History, now: Observation) -> str:
    return template.render(task=now.goal, steps=steps, history=history, observation=now.text, admissible=now.admissible)


def load_prompt_format(config: ConfigDict, environment: object) -> PromptFormat:
    def chosen(name: str, default: Any = "") -> Any:
        return config.dialogue[name] or getattr(environment, name, default) or default

    reference, parser = None, getattr(environment, "parse", None)
    if config.dialogue.layout == "reference":
        reference, templates = _reference_templates(config, environment)
        parser, texts = reference.parse, {field: template.text for field, template in templates.items()}
    else:
        later = config.env.template or getattr(environment, "template", "")
        paths = {LATER: later, FIRST: config.dialogue.first_template}
        templates = {field: Template.load_for(environment, path) for field, path in paths.items() if path}
        texts = {field: read_text(paths[field], "prompt template") for field in templates}
    if path := chosen("follow_up_template"):
        templates[FOLLOW_UP] = Template.load(path, required=("observation",))
        texts[FOLLOW_UP] = read_text(path, "prompt template")

    parser = import_object(config.dialogue.parser) if config.dialogue.parser else parser
    if parser is not None and not callable(parser):
        raise UserError(f"The parser {parser!r} is not a function. Define it to take a reply and give (action, valid).")
    tools, stops = getattr(environment, "tools", ()), chosen("stop_strings", ())
    if not isinstance(tools, list | tuple) or not all(isinstance(tool, dict) for tool in tools):
        raise UserError("The environment's `tools` must be a list of JSON schemas, each a dict. See docs/dialogue.md.")
    if isinstance(stops, str) or not all(isinstance(string, str) and string for string in stops):
        raise UserError(f"The stop strings are {stops!r}. Give a tuple of strings, none empty, such as ('</a>',).")

    format_history = getattr(environment, "format_history", observations_and_actions)
    prompt_format = PromptFormat(
        texts, templates, format_history, reference, chosen("system_prompt"), list(tools), tuple(stops), parser
    )
    if config.env.history < prompt_format.least_history and config.env.dialogue == "rebuilt":
        raise UserError("The prompt template shows observations only in its {history}. Set env.history to 1 or more.")
    return prompt_format


def _reference_templates(config: ConfigDict, environment: object) -> tuple[ReferenceLayout, dict[str, Template]]:
    layout = getattr(environment, "reference_layout", None)
    if layout is None:
        raise UserError(f"{config.env.name} has no reference layout. Set dialogue.layout=standard.")
    first, later = config.dialogue.first_template, config.env.template
    if bool(first) != bool(later):
        raise UserError(f"The reference layout has two templates, and only one was given. Set {FIRST} and {LATER}.")
    slots, templates = list(layout.values(0, [], Observation("", "", ()))), {}
    for field, source in {LATER: later or layout.later_template, FIRST: first or layout.first_template}.items():
        text = str(import_object(source)) if ".py:" in str(source) else read_text(source, "prompt template")
        # Copying a template out of Python source easily loses the newline at each end, or adds more.
        template = Template("\n" + text.strip("\n") + "\n", is_format_string=True)
        known = [slot for slot in slots if field == LATER or slot != "action_history"]
        templates[field] = template.check(f"{field} ({source})", known, required=("current_observation",))
    return layout, templates


class Dialogue:
    """The `rebuilt` dialogue, in which each prompt is one user message, written afresh. Other dialogues subclass it."""

    extends_prompts = False  # Whether a prompt usually starts with the last one and its reply.

    def __init__(self, chat: Chat, prompt_format: PromptFormat, history: int, max_tokens: int) -> None:
        self.chat, self.prompt_format = chat, prompt_format
        self.history = max(history, prompt_format.least_history)  # A message shows at most so many earlier steps.
        self.max_tokens = max_tokens  # This limit on a prompt does not count skills, which are never cut.
        if (least := len(self._ids((("user", ""),))) + _SPARE_TOKENS) > max_tokens:
            raise UserError(
                f"The chat template alone, with any system prompt and tools, needs {least} tokens, and "
                f"rollout.max_prompt_tokens is {max_tokens}. Raise that."
            )

    def task_prompt(self, task: Task, turns: Sequence[Turn], now: Observation, skills: str) -> tuple[np.ndarray, bool]:
        """Returns the next prompt's ids, and whether anything was cut. What a task or a call gives comes first."""
        if now.call:
            return self._called(now.call, turns, skills)
        if task.prompt and not turns:
            return self._own_prompt(task, skills), False
        dialogue, system, usual = self, _own_system_prompt(task.prompt), self.prompt_format
        if system or task.tools:
            dialogue, system = copy.copy(self), system or usual.system_prompt
            dialogue.prompt_format = dataclasses.replace(usual, system_prompt=system, tools=task.tools or usual.tools)
        return dialogue.prompt(turns, now, skills)

    def prompt(self, turns: Sequence[Turn], now: Observation, skills: str = "") -> tuple[np.ndarray, bool]:
        """Returns the ids of the prompt that follows `turns`, and whether anything was cut to make it fit."""
        history = [(turn.observation, turn.action) for turn in turns[max(len(turns) - self.history, 0) :]]
        message = self.prompt_format.message(len(turns), history, now)
        ids = self._ids((("user", message),))
        if is_cut := len(ids) > self.max_tokens:
            message = self._shortened(len(turns), history, now)
        return self._ids((("user", message),), skills=skills) if is_cut or skills else ids, is_cut

    def read(self, response_ids: np.ndarray) -> tuple[str, str, bool]:
        """Returns the reply's text, its action, and whether its format is valid."""
        reply = self.chat.whole_reply(response_ids)
        parser, reference = self.prompt_format.parser, self.prompt_format.reference
        if (answer := self._after_reasoning(reply)) is None:
            return reply, "", False
        if parser is None:
            return reply, *parse_response(reply, self.chat.think_in_prompt and not self.chat.opens_think)
        checks_think_tags = reference is not None and parser == reference.parse
        match parsed := parser(answer if self.chat.thinking and not checks_think_tags else reply):
            case (str(action), valid):
                return reply, action, bool(valid)
        raise UserError(f"The parser returned {parsed!r:.200}. Make it return (action, valid), the action a string.")

    def read_for_agent(self, response_ids: np.ndarray) -> tuple[str, str, bool]:
        """Does what `read` does, but an agent's action is all that follows the reasoning."""
        answer = self._after_reasoning(reply := self.chat.whole_reply(response_ids))
        return reply, answer or "", answer is not None

    def stop_length(self, response_ids: np.ndarray, also: tuple[str, ...] = ()) -> int | None:
        """Returns the response's length if it contains a stop string, else None. This is the sampler's stop rule."""
        if not (strings := self.prompt_format.stop_strings + also):
            return None
        answer = self._after_reasoning(self.chat.whole_reply(response_ids)) or ""
        return len(response_ids) if any(string in answer for string in strings) else None

    def room_for(self, skills: str) -> int:
        """Returns the length of the longest prompt with these skills in it."""
        return self.max_tokens + (len(self.chat.paragraph(skills)) + _SPARE_TOKENS if skills else 0)

    def usable_tasks(self, tasks: Sequence[Task], too_long: str) -> Sequence[Task]:
        """Checks the tasks' own prompts. A task whose prompt is too long is left out if `too_long` is "skip"."""
        self._check_messages(tasks)

        @functools.cache
        def template_tokens(roles: tuple[str, ...]) -> int:
            return len(self._ids(tuple((role, "?") for role in roles) or "?")) + 4 * len(roles)

        def most_tokens(task: Task) -> int:
            """A token holds a byte or more, so most prompts are seen to fit without being tokenised."""
            roles, texts = ((), task.prompt) if isinstance(task.prompt, str) else zip(*task.prompt, strict=True)
            size = template_tokens(roles) + len("".join(texts).encode(errors="replace"))
            return size + self.max_tokens * bool(task.tools)  # Only the template knows how long it writes tools.

        doubtful = [task for task in tasks if task.prompt and most_tokens(task) > self.max_tokens]
        if too_long == "refuse":
            for task in heapq.nlargest(CHECKED_AHEAD, doubtful, key=lambda x: most_tokens(x) + len(str(x.tools))):
                self._own_prompt(task)
            return tasks
        progress = tqdm(doubtful, desc="measuring prompts", leave=False, disable=None)
        skipped = dict.fromkeys(x.id for x in progress if len(self._ids(x.prompt, x.tools)) > self.max_tokens)
        if not skipped:
            return tasks
        count = f"{len(skipped)} of {len(tasks)} tasks, such as {next(iter(skipped))},"
        if len(skipped) == len(tasks):
            raise UserError(f"{count} have a prompt over rollout.max_prompt_tokens. Raise that.")
        log.warning("%s are skipped, as their prompts are too long.", count)
        return [task for task in tasks if task.id not in skipped]

    def _check_messages(self, tasks: Sequence[Task]) -> None:
        system, own_systems = self.prompt_format.system_prompt, 0
        for task in tasks:
            if isinstance(task.prompt, str):
                if task.prompt and task.tools:
                    raise UserError(f"The task {task.id} has tools, so its prompt must be messages. Set env.prompt.")
                continue
            if marker := self.chat.marker_in("\n".join(text for _, text in task.prompt)):
                raise UserError(
                    f"The prompt of the task {task.id} holds {marker}, so it seems to have a chat template already. "
                    "Remove the markers, or give the prompt as plain text, which gets no second template."
                )
            if _own_system_prompt(task.prompt):
                own_systems += 1
            elif isinstance(task.data, Mapping) and system[:1] + system[-1:] == "{}" and system[1:-1] in task.data:
                raise UserError(
                    f"The task {task.id} would read {system} as it stands, since dialogue.system_prompt is no "
                    "template. Leave that empty, and give the rows a column named system."
                )
        if system and own_systems:
            message = "%d of %d tasks have their own system prompt, which is used in place of dialogue.system_prompt."
            log.warning(message, own_systems, len(tasks))

    def _own_prompt(self, task: Task, skills: str = "") -> np.ndarray:
        try:
            return self._called(Call(task.prompt, task.tools), (), skills)[0]
        except PromptTooLong as error:
            raise EpisodeFailed(
                f"The task {task.id} ({task.text[:60]!r}) does not fit. {error} Or set rollout.too_long=skip."
            ) from error

    def _called(self, call: Call, turns: Sequence[Turn], skills: str) -> tuple[np.ndarray, bool]:
        """Tokenising a reply again could change its ids, so a call keeps those of the turn that it extends.

        They hold earlier reasoning too. If that is too much, the messages are written afresh, which counts as a cut.
        """
        if call.extends and not isinstance(call.prompt, str):
            ids = self._extended(turns[call.extends[0]], call.prompt[call.extends[1] :])
            if len(ids) <= self.room_for(skills):
                return ids, False
        ids = self._ids(call.prompt, call.tools, skills)
        if len(ids) > self.room_for(skills):
            raise PromptTooLong(
                f"The prompt has {len(ids)} tokens, and rollout.max_prompt_tokens is {self.max_tokens}. Raise that."
            )
        return ids, call.extends is not None

    def _extended(self, turn: Turn, messages: Messages) -> np.ndarray:
        return np.concatenate([turn.prompt_ids, turn.response_ids, self.chat.follow_up(turn.response_ids, messages)])

    def _ids(self, prompt: Prompt, tools: Tools = (), skills: str = "") -> np.ndarray:
        """Skills open the last message. The dialogue's system prompt and tools stand in where a prompt has none."""
        lead, system = f"{skills.lstrip()}\n\n" if skills.strip() else "", self.prompt_format.system_prompt
        if isinstance(prompt, str):
            if system:
                raise UserError("A prompt of plain text cannot show a system prompt. Set env.prompt, or drop that.")
            return self.chat.plain_opening(lead + prompt)
        system = _own_system_prompt(prompt) or system
        *earlier, (role, text, *calls) = prompt[1:] if prompt[0][0] == "system" and prompt[1:] else prompt
        messages = [*([("system", system)] if system else []), *earlier, (role, lead + text, *calls)]
        return self.chat.opening(messages, tools or self.prompt_format.tools)

    def _after_reasoning(self, reply: str) -> str | None:
        """Returns what follows a thinking model's reasoning, or None until that ends. Actions inside it are drafts."""
        if not ((self.chat.thinking or self.chat.opens_think) and reply.lstrip().startswith("<think>")):
            return reply
        return None if ends_in_reasoning(reply) else reply.partition("</think>")[2].lstrip()

    def _shortened(self, steps: int, history: History, now: Observation) -> str:
        """Drops the oldest history, then the middle of the observation, and then that of the list of actions too."""

        def fits(message: str) -> bool:
            return len(self._ids((("user", message),))) <= self.max_tokens

        while len(history) > self.prompt_format.least_history:
            history = history[1:]
            if fits(message := self.prompt_format.message(steps, history, now)):
                return message

        def with_ends(length: int, cuts_actions: bool) -> str:
            actions = tuple(_ends("\n".join(now.admissible), length).splitlines()) if cuts_actions else now.admissible
            shorter = dataclasses.replace(now, text=_ends(now.text, length), admissible=actions)
            return self.prompt_format.message(steps, history, shorter)

        for cuts_actions in (False, True):
            longest = max(len(now.text), len("\n".join(now.admissible)) if cuts_actions else 0)
            if message := _longest_fitting(functools.partial(with_ends, cuts_actions=cuts_actions), longest // 2, fits):
                return message
        raise EpisodeFailed(
            f"The goal {now.goal[:60]!r} and the instructions leave no room for the observation within "
            f"rollout.max_prompt_tokens, which is {self.max_tokens}. Raise that."
        )


class ChatDialogue(Dialogue):
    """The `chat` dialogue, in which each prompt is the last prompt, the ids sampled for it, and one more message."""

    extends_prompts = True

    def __init__(self, chat: Chat, prompt_format: PromptFormat, history: int, max_tokens: int) -> None:
        super().__init__(chat, prompt_format, history, max_tokens)
        for role in ("user", "tool") if prompt_format.tools else ("user",):
            chat.template.check_role(role)

    def prompt(self, turns: Sequence[Turn], now: Observation, skills: str = "") -> tuple[np.ndarray, bool]:
        if not turns:
            return super().prompt(turns, now, skills)
        last = turns[-1]
        is_result = self.prompt_format.tools and last.valid_format
        message = ("tool", now.text) if is_result else ("user", self.prompt_format.follow_up(len(turns), now))
        ids = self._extended(last, [message])
        if len(ids) <= self.room_for(skills):
            return ids, False
        # The chat is full. A new one starts from a rebuilt message, which repeats the task and the latest steps.
        return super().prompt(turns, now, skills)[0], True


def build_dialogue(config: ConfigDict, environment: object, chat: Chat) -> Dialogue:
    name = config.env.dialogue
    kind = import_object(name) if ":" in name else {"rebuilt": Dialogue, "chat": ChatDialogue}.get(name)
    if not (isinstance(kind, type) and issubclass(kind, Dialogue)):
        raise UserError(f"{name} is not a dialogue. Set env.dialogue to rebuilt, chat, or a subclass of Dialogue.")
    return kind(chat, load_prompt_format(config, environment), config.env.history, config.rollout.max_prompt_tokens)


def _own_system_prompt(messages: Prompt) -> str:
    return messages[0][1] if len(messages) > 1 and messages[0][0] == "system" and messages[0][1].strip() else ""


def _longest_fitting(write: Callable[[int], str], most: int, fits: Callable[[str], bool]) -> str:
    """Bisects for the largest length from 1 to `most` whose message fits, and returns that message, or else ""."""
    lengths = range(most, 0, -1)
    index = bisect.bisect_left(lengths, True, key=lambda length: fits(write(length)))
    return write(lengths[index]) if index < len(lengths) else ""


def _ends(text: str, length: int) -> str:
    """Keeps `length` characters at each end of the text."""
    return text if len(text) < 2 * length else text[:length] + ELLIPSIS + text[-length:]
