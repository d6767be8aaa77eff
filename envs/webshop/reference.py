"""How SDAR and verl-agent show WebShop to the model."""

from collections.abc import Sequence
from pathlib import Path

from pcsd_jax.envs.prompts import ReferenceLayout
from pcsd_jax.envs.webshop.game import SEPARATOR


def format_page(page: str, goal: str) -> str:
    """Quotes each piece after the goal in a page of the original shop. A page without the goal stays as it is."""
    pieces = page.split(SEPARATOR)
    if goal not in pieces:
        return page
    return SEPARATOR.join(f"'{piece}'" for piece in pieces[pieces.index(goal) + 1 :])


def _format_actions(actions: Sequence[str]) -> str:
    """SDAR also lists the search button, although clicking it does nothing."""
    if "search[<your query>]" in actions:
        actions = [*actions, "click[search]"]
    return "\n".join(f"'{action}'," for action in actions)


def _format_observation(text: str, goal: str, is_first: bool) -> str:
    """Our observations hold only the part of the page after the goal."""
    return format_page(goal + SEPARATOR + text, goal)


REFERENCE_LAYOUT = ReferenceLayout(
    first_template=Path(__file__).with_name("reference_first.txt"),
    later_template=Path(__file__).with_name("reference_later.txt"),
    actions_slot="available_actions",
    format_actions=_format_actions,
    format_observation=_format_observation,
    tail_length=20,
    max_characters=13_000,
)
