"""How an episode's turns become a prompt, and a reply an action. docs/dialogue.md describes the two dialogues."""

import dataclasses
import functools
import hashlib
import heapq
import json
import logging
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from ml_collections import ConfigDict
from tqdm.auto import tqdm

from pcsd_jax.envs.prompts import PlainMessage, ReferenceTemplates, Template, observations_and_actions, parse_response
from pcsd_jax.envs.protocol import Environment, Observation, Prompt, Task
from pcsd_jax.envs.text_files import read_text
from pcsd_jax.episodes import Turn
from pcsd_jax.errors import UserError
from pcsd_jax.model.chat import Chat
from pcsd_jax.user_code import import_object

# The text side of a dialogue: templates, system prompt, tools and parser. It needs no tokenizer.
#
# Each part comes from the config if that sets it, else from the environment, else from our defaults.


# (actions taken so far, the last (observation, action) pairs to show, the current observation) → a user message
Message = Callable[[int, Sequence[tuple[str, str]], Observation], str]
Parser = Callable[[str], tuple[str, bool]]


@dataclasses.dataclass(frozen=True)
class PromptFormat:
    message: Message  # a whole prompt's message: every one in `rebuilt`, and the first in `chat`
    follow_up: Message  # a later message in `chat`
    least_history: int  # 1 if only the history shows the current observation, else 0
    system_prompt: str
    tools: Sequence[Mapping[str, Any]]
    stop_strings: tuple[str, ...]
    parser: Parser | None  # None for our own, `parse_response`
    templates: Mapping[str, str]  # the config field that can name a template → the text that is in use
    parser_reads_reasoning: bool  # SDAR's parser checks the think tags itself.

    @property
    def fingerprint(self) -> str:
        """Changes when a text that the model reads does."""
        extras = [part for part in (self.system_prompt, self.tools, self.stop_strings) if part]
        parts = [*self.templates.values(), *extras]
        content = parts[0] if len(parts) == 1 else parts  # Run folders of format 1 hold a lone template's digest.
        return hashlib.sha256(json.dumps(content).encode()).hexdigest()[:16]


def load_prompt_format(config: ConfigDict, environment: Environment) -> PromptFormat:
    settings = config.dialogue
    parser = getattr(environment, "parse", None)
    if settings.layout == "reference":
        reference = _reference_templates(config, environment)
        templates = {"env.template": reference.later, "dialogue.first_template": reference.first}
        message: Message = reference.message
        parser, least_history, lists_actions = reference.layout.parse, 0, True
    else:
        later_path = config.env.template or getattr(environment, "template", "")
        paths = {"env.template": later_path, "dialogue.first_template": settings.first_template}
        format_history = getattr(environment, "format_history", observations_and_actions)
        message = PlainMessage(format_history, asks_for_tags=not (parser or settings.parser)).message
        least_history, lists_actions = 0, True
        if later_path:
            later = Template.load_for(environment, later_path)
            message = later.message
            least_history, lists_actions = int("observation" not in later.slots), "admissible" in later.slots
        if settings.first_template:
            message = _first_then_later(Template.load_for(environment, settings.first_template).message, message)
        templates = {field: read_text(path, "prompt template") for field, path in paths.items() if path}
    if config.env.history < least_history and config.env.dialogue == "rebuilt":
        raise UserError("The prompt template shows observations only in its {history}. Set env.history to 1 or more.")

    follow_up: Message = _observation_and_actions if lists_actions else _observation_alone
    if path := settings.follow_up_template or getattr(environment, "follow_up_template", ""):
        follow_up = Template.load(path, required=("observation",)).message
        templates["dialogue.follow_up_template"] = read_text(path, "prompt template")
    if settings.parser:
        parser = import_object(settings.parser)
    if parser is not None and not callable(parser):
        raise UserError(f"The parser {parser!r} is not a function. Define it to take a reply and give (action, valid).")
    return PromptFormat(
        message=message,
        follow_up=follow_up,
        least_history=least_history,
        system_prompt=settings.system_prompt or getattr(environment, "system_prompt", None) or "",
        tools=_tools(environment),
        stop_strings=_stop_strings(settings.stop_strings or getattr(environment, "stop_strings", ())),
        parser=parser,
        templates=templates,
        parser_reads_reasoning=settings.layout == "reference" and not settings.parser,
    )


def _reference_templates(config: ConfigDict, environment: Environment) -> ReferenceTemplates:
    layout = getattr(environment, "reference_layout", None)
    if layout is None:
        raise UserError(
            f"{config.env.name} has no reference layout, as ALFWorld and WebShop do. Set dialogue.layout=standard."
        )
    first: str | Path = config.dialogue.first_template
    later: str | Path = config.env.template
    if bool(first) != bool(later):
        raise UserError(
            "The reference layout has two templates, and only one was given. Set both dialogue.first_template and "
            "env.template, or neither."
        )
    first, later = first or layout.first_template, later or layout.later_template
    templates = ReferenceTemplates(layout, layout.load_template(first), layout.load_template(later))
    if "{action_history}" in templates.first:
        raise UserError(
            f"{first} has an {{action_history}} slot, but the first turn has no history. "
            "Give the first turn's template as dialogue.first_template, and the other as env.template."
        )
    return templates


def _first_then_later(first: Message, later: Message) -> Message:
    def message(steps: int, history: Sequence[tuple[str, str]], now: Observation) -> str:
        return (later if steps else first)(steps, history, now)

    return message


def _observation_alone(steps: int, history: Sequence[tuple[str, str]], now: Observation) -> str:
    return now.text


def _observation_and_actions(steps: int, history: Sequence[tuple[str, str]], now: Observation) -> str:
    if not now.admissible:
        return now.text
    return "\n".join([now.text, "", "Admissible actions:", *now.admissible])


def _tools(environment: Environment) -> list[Mapping[str, Any]]:
    tools = getattr(environment, "tools", ())
    if not isinstance(tools, list | tuple) or not all(isinstance(tool, dict) for tool in tools):
        raise UserError("The environment's `tools` must be a list of JSON schemas, each a dict. See docs/dialogue.md.")
    return list(tools)


def _stop_strings(strings: Sequence[str]) -> tuple[str, ...]:
    if isinstance(strings, str) or not all(isinstance(string, str) and string for string in strings):
        raise UserError(f"The stop strings are {strings!r}. Give a tuple of strings, none empty, such as ('</a>',).")
    return tuple(strings)


ELLIPSIS = " ... "
_SPARE_TOKENS = 8  # Tokens may split differently where two texts meet.


class Dialogue:
    """The `rebuilt` dialogue: each prompt is one user message, written afresh. Other dialogues subclass it."""

    extends_prompts = False  # whether a prompt usually starts with the last one and its reply

    def __init__(self, chat: Chat, prompt_format: PromptFormat, history: int, max_tokens: int) -> None:
        self.chat, self.prompt_format = chat, prompt_format
        self.history = history  # the most (observation, action) pairs in a message
        self.max_tokens = max_tokens  # of a prompt, not counting skills, which are never cut
        self._frame = chat.frame(prompt_format.system_prompt, prompt_format.tools)
        if (least := len(chat.opening(self._frame, "")) + _SPARE_TOKENS) > max_tokens:
            raise UserError(
                f"The chat template alone, with any system prompt and tools, needs {least} tokens, and "
                f"rollout.max_prompt_tokens is {max_tokens}. Raise that."
            )

    def prompt(self, turns: Sequence[Turn], now: Observation, skills: str = "") -> tuple[np.ndarray, bool]:
        """The ids of the prompt that follows `turns`, and whether anything was cut to keep it within the limit."""
        history = [(turn.observation, turn.action) for turn in turns[max(len(turns) - self.history, 0) :]]
        message = self.prompt_format.message(len(turns), history, now)
        ids = self.chat.opening(self._frame, message)
        cut = len(ids) > self.max_tokens
        if cut:
            message = self._shortened(len(turns), history, now)
        if skills.strip():
            message = f"{skills.lstrip()}\n\n{message}"
        if cut or skills:
            ids = self.chat.opening(self._frame, message)
        return ids, cut

    def read(self, response_ids: np.ndarray) -> tuple[str, str, bool]:
        """The reply's text, its action, and whether its format is valid."""
        text = self.chat.text(response_ids)
        if (answer := self._answer(text)) is None:
            return text, "", False
        whole = f"<think>{text}" if self.chat.opens_think else text
        if self.prompt_format.parser is None:
            return text, *parse_response(whole, self.chat.think_in_prompt and not self.chat.opens_think)
        reads_whole = self.chat.thinking and self.prompt_format.parser_reads_reasoning
        return text, *_checked(self.prompt_format.parser(whole if reads_whole else answer))

    def stop_length(self, response_ids: np.ndarray) -> int | None:
        """The response's length if it contains a stop string, else None. This is the sampler's stop rule."""
        if not self.prompt_format.stop_strings:
            return None
        text = self._answer(self.chat.text(response_ids)) or ""
        return len(response_ids) if any(string in text for string in self.prompt_format.stop_strings) else None

    def room_for(self, skills: str) -> int:
        """The length of the longest prompt with these skills in it."""
        return self.max_tokens + (len(self.chat.paragraph(skills)) + _SPARE_TOKENS if skills else 0)

    def _answer(self, reply: str) -> str | None:
        """What follows a thinking model's reasoning, or None until that ends. Actions in the reasoning are drafts."""
        if not (self.chat.thinking and (self.chat.opens_think or reply.lstrip().startswith("<think>"))):
            return reply
        _, closing_tag, answer = reply.partition("</think>")
        return answer.lstrip() if closing_tag else None

    def _shortened(self, steps: int, history: Sequence[tuple[str, str]], now: Observation) -> str:
        """Drops the oldest history first, and then the middle of the observation."""
        while len(history) > self.prompt_format.least_history:
            history = history[1:]
            if self._fits(message := self.prompt_format.message(steps, history, now)):
                return message

        def message_with(observation: str) -> str:
            return self.prompt_format.message(steps, history, dataclasses.replace(now, text=observation))

        message = message_with(_without_middle(now.text, lambda text: self._fits(message_with(text))))
        if self._fits(message):
            return message
        # Something else is too long, such as the list of actions. Losing its middle is better than ending the run.
        return _without_middle(message, self._fits)

    def _fits(self, message: str) -> bool:
        return len(self.chat.opening(self._frame, message)) <= self.max_tokens


class ChatDialogue(Dialogue):
    """The `chat` dialogue: each prompt is the last prompt, the ids sampled for it, and one more message."""

    extends_prompts = True

    def __init__(self, chat: Chat, prompt_format: PromptFormat, history: int, max_tokens: int) -> None:
        super().__init__(chat, prompt_format, max(history, prompt_format.least_history), max_tokens)
        chat.template.check_role("user")
        if prompt_format.tools:
            chat.template.check_role("tool")

    def prompt(self, turns: Sequence[Turn], now: Observation, skills: str = "") -> tuple[np.ndarray, bool]:
        if not turns:
            return super().prompt(turns, now, skills)
        last = turns[-1]
        if self.prompt_format.tools and last.valid_format:
            role, message = "tool", now.text
        else:
            role, message = "user", self.prompt_format.follow_up(len(turns), [], now)
        new_ids = self.chat.follow_up(last.response_ids, role, message)
        ids = np.concatenate([last.prompt_ids, last.response_ids, new_ids])
        if len(ids) <= self.room_for(skills):
            return ids, False
        # The chat is full. A new one starts from a rebuilt message, which repeats the task and the latest steps.
        return super().prompt(turns, now, skills)[0], True


def build_dialogue(config: ConfigDict, environment: Environment, chat: Chat) -> Dialogue:
    name = config.env.dialogue
    kind = import_object(name) if ":" in name else {"rebuilt": Dialogue, "chat": ChatDialogue}.get(name)
    if not (isinstance(kind, type) and issubclass(kind, Dialogue)):
        raise UserError(
            f"{name} is not a dialogue. Set env.dialogue to rebuilt, chat, or file.py:name of a subclass of "
            "pcsd_jax.rollout.dialogue.Dialogue."
        )
    return kind(chat, load_prompt_format(config, environment), config.env.history, config.rollout.max_prompt_tokens)


def _checked(parsed: object) -> tuple[str, bool]:
    match parsed:
        case (str(action), valid):
            return action, bool(valid)
    raise UserError(f"The parser returned {parsed!r:.200}. Make it return (action, valid), the action a string.")


def _without_middle(text: str, fits: Callable[[str], bool]) -> str:
    """As much of both ends of `text` as fits, found by bisection."""

    def ends(length: int) -> str:
        return text[:length] + ELLIPSIS + text[len(text) - length :]

    low, high = 0, len(text) // 2
    while low < high:
        middle = (low + high + 1) // 2
        if fits(ends(middle)):
            low = middle
        else:
            high = middle - 1
    return ends(low)


# To refuse a long prompt, only this many of the longest are tokenised at the start. Any other is checked when played.
CHECKED_AHEAD = 10_000

log = logging.getLogger(__name__)


class TaskPrompts:
    def __init__(self, dialogue: Dialogue) -> None:
        self._dialogue, self._chat, self._prompt_format = dialogue, dialogue.chat, dialogue.prompt_format
        self._frame = functools.lru_cache(64)(lambda system: self._chat.frame(system, self._prompt_format.tools))

    def prompt(self, task: Task, turns: Sequence[Turn], now: Observation, skills: str) -> tuple[np.ndarray, bool]:
        """As `Dialogue.prompt`, but an episode starts with its task's own prompt if it has one."""
        if task.prompt and not turns:
            return self._ids(task, skills), False
        return self._dialogue.prompt(turns, now, skills)

    def fitting(self, tasks: Sequence[Task], too_long: str) -> Sequence[Task]:
        """The tasks without those whose prompts are too long, if `too_long` is "skip"."""
        limit = self._dialogue.max_tokens
        frame_tokens = functools.cache(self._frame_tokens)

        def most_tokens(task: Task) -> int:
            """A token holds a byte or more, so most prompts are seen to fit without being tokenised."""
            if isinstance(task.prompt, str):
                return frame_tokens(()) + len(task.prompt.encode(errors="replace"))
            roles, texts = zip(*task.prompt, strict=True)
            return frame_tokens(roles) + len("".join(texts).encode(errors="replace"))

        doubtful = [task for task in tasks if task.prompt and most_tokens(task) > limit]
        if too_long == "refuse":
            for task in heapq.nlargest(CHECKED_AHEAD, doubtful, key=most_tokens):
                self._ids(task)
            return tasks
        progress = tqdm(doubtful, desc="measuring prompts", leave=False, disable=None)
        skipped = dict.fromkeys(task.id for task in progress if len(self._tokenised(task.prompt)) > limit)
        if not skipped:
            return tasks
        first = next(iter(skipped))
        if len(skipped) == len(tasks):
            raise UserError(f"Every task, such as {first}, has a prompt over rollout.max_prompt_tokens. Raise that.")
        log.warning(
            "%d of %d tasks are skipped, as their prompts are too long. The first is %s.",
            len(skipped),
            len(tasks),
            first,
        )
        return [task for task in tasks if task.id not in skipped]

    def _ids(self, task: Task, skills: str = "") -> np.ndarray:
        """The task's prompt, with any skills at the start of its last message."""
        ids = self._tokenised(task.prompt, f"{skills.lstrip()}\n\n" if skills.strip() else "")
        if len(ids) > self._dialogue.room_for(skills):
            raise self._refusal(task, len(ids))
        return ids

    def _frame_tokens(self, roles: Sequence[str]) -> int:
        """What the chat template adds to messages with these roles, with room for tokens that split at each end."""
        return len(self._tokenised(tuple((role, "?") for role in roles) or "?")) + 4 * len(roles)

    def _tokenised(self, prompt: Prompt, lead: str = "") -> np.ndarray:
        system = self._prompt_format.system_prompt
        if isinstance(prompt, str):
            if system:
                raise UserError("A prompt of plain text cannot show a system prompt. Set env.prompt, or drop that.")
            return self._chat.plain_opening(lead + prompt)
        messages = [*prompt[:-1], (prompt[-1][0], lead + prompt[-1][1])]
        if messages[0][0] == "system":
            system = messages.pop(0)[1]
        if len(messages) == 1:
            return self._chat.opening(self._frame(system), messages[0][1])
        return self._chat.opening_of([("system", system), *messages] if system else messages, self._prompt_format.tools)

    def _refusal(self, task: Task, tokens: int) -> UserError:
        return UserError(
            f"The prompt of the task {task.id} ({task.text[:60]!r}) has {tokens} tokens, and rollout.max_prompt_tokens "
            f"is {self._dialogue.max_tokens}. Raise that, or leave such tasks out with rollout.too_long=skip."
        )
