"""How SDAR and verl-agent show ALFWorld to the model."""

from collections.abc import Sequence
from pathlib import Path

from pcsd_jax.envs.prompts import ReferenceLayout


def _format_actions(commands: Sequence[str]) -> str:
    return "\n ".join(f"'{command}'" for command in commands if command != "help")


def _format_observation(text: str, goal: str, is_first: bool) -> str:
    """Puts back what our observations leave out: the banner and the task, and the newline that ends the help."""
    if is_first:
        return f"-= Welcome to TextWorld, ALFRED! =-\n\n{text}\n\nYour task is to: {goal}"
    if text.startswith("Available commands:"):
        return f"{text}\n"
    return text


REFERENCE_LAYOUT = ReferenceLayout(
    first_template=Path(__file__).with_name("reference_first.txt"),
    later_template=Path(__file__).with_name("reference_later.txt"),
    actions_slot="admissible_actions",
    format_actions=_format_actions,
    format_observation=_format_observation,
    tail_length=30,
)
