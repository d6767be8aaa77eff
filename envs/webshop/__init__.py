"""WebShop (Yao et al., 2022) in pure Python: the 1,000-product shop with synthetic goals."""

import dataclasses
import hashlib
import json
from collections.abc import Mapping, Sequence
from pathlib import Path

from pcsd_jax.envs.prompts import ReferenceLayout
from pcsd_jax.envs.protocol import Observation, Task
from pcsd_jax.envs.webshop.data import Product, prepare, uniform
from pcsd_jax.envs.webshop.shop import Goal, Shop, can_search, load_shop
from pcsd_jax.errors import UserError

__all__ = ["Goal", "Shop", "WebShop", "load_shop", "prepare"]

VALIDATION_GOALS = 500
BACK, PREVIOUS, NEXT, BUY = "Back to Search", "< Prev", "Next >", "Buy Now"
SUB_PAGES = ("Description", "Features", "Reviews")
RESULTS_PER_PAGE = 10
SEPARATOR = " [SEP] "
SEARCH_ACTION = "search[<your query>]"


def _reference_actions(actions: Sequence[str]) -> str:
    """SDAR also lists the search button, although clicking it does nothing."""
    listed = [*actions, "click[search]"] if SEARCH_ACTION in actions else actions
    return "\n".join(f"'{action}'," for action in listed)


def format_page(page: str, goal: str) -> str:
    """Quotes each piece after the goal in a page of the original shop. A page without the goal stays as it is."""
    pieces = page.split(SEPARATOR)
    if goal not in pieces:
        return page
    return SEPARATOR.join(f"'{piece}'" for piece in pieces[pieces.index(goal) + 1 :])


class WebShop:
    """A task is a goal, and its type is the department of the goal's product."""

    template = Path(__file__).with_name("prompt.txt")
    skills_dir = Path(__file__).with_name("skills")
    # This is how SDAR and verl-agent show WebShop to the model. Our observations hold the page after the goal.
    reference_layout = ReferenceLayout(
        first_template=Path(__file__).with_name("reference_first.txt"),
        later_template=Path(__file__).with_name("reference_later.txt"),
        actions_slot="available_actions",
        format_actions=_reference_actions,
        format_observation=lambda text, goal, is_first: format_page(goal + SEPARATOR + text, goal),
        tail_length=20,
        max_characters=13_000,
    )
    validation_splits: tuple[str, ...] = ("valid",)

    def __init__(self, data_dir: str = "") -> None:
        self.shop = load_shop(data_dir)
        tasks = [
            Task(task_id, self.shop.products[goal.asin].category, goal.text)
            for task_id, goal in self.shop.goals.items()
        ]
        # Some goals have the same text. Shuffling by text keeps them together, and any that the cut would separate
        # from their twin in the validation set are left out of training.
        tasks.sort(key=lambda task: uniform("split", task.text))
        valid = tuple(tasks[:VALIDATION_GOALS])
        train = tuple(task for task in tasks[VALIDATION_GOALS:] if task.text != valid[-1].text)
        if not train:
            raise UserError(
                f"The catalogue gives {len(tasks)} goals, and validation takes {VALIDATION_GOALS}, "
                "which leaves none for training. Point env.data_dir at a larger catalogue."
            )
        self._splits = {"train": train, "valid": valid}
        types = sorted({task.type for task in tasks})
        self.type_labels: Mapping[str, str] = {name: name.capitalize() for name in types}

    def tasks(self, split: str) -> Sequence[Task]:
        if split not in self._splits:
            raise UserError(f"WebShop has no split {split!r}. Choose one of: {', '.join(self._splits)}.")
        return self._splits[split]

    def fingerprint(self, split: str) -> str:
        """Hashes the split's goals and the products, which decide every page and score."""
        goals = [dataclasses.astuple(self.shop.goals[task.id]) for task in self.tasks(split)]
        products = [dataclasses.astuple(product) for product in self.shop.products.values()]
        # A set is written as a sorted list, because its own order differs between processes.
        content = json.dumps([goals, products], default=sorted)
        return hashlib.sha256(content.encode()).hexdigest()[:16]

    def open(self, task: Task) -> "ShopGame":
        if task.id not in self.shop.goals:
            raise UserError(f"WebShop has no task {task.id!r}. Use the data folder that the task came from.")
        return ShopGame(self.shop, self.shop.goals[task.id])


@dataclasses.dataclass(frozen=True)
class Page:
    pieces: Sequence[str]  # The page's text after the goal, which the prompt shows elsewhere.
    buttons: Sequence[str] = ()
    asins: Sequence[str] = ()
    options: Sequence[tuple[str, str]] = ()  # Each option's (value, name), as in ("red", "color").

    @property
    def clickables(self) -> list[str]:
        links = [label.lower() for label in (*self.buttons, *self.asins)]
        labels = dict.fromkeys([*links, *(value for value, _ in self.options)])
        return [label for label in labels if label not in ("", "search")]


SEARCH_PAGE = Page(["Search"])


class ShopGame:
    """One visit to the shop."""

    def __init__(self, shop: Shop, goal: Goal) -> None:
        self._shop, self._goal = shop, goal
        self.reset()

    def reset(self) -> Observation:
        self._page = SEARCH_PAGE
        self._searches = 0
        self._results: Sequence[str] = ()
        self._page_number = 1
        self._product: Product | None = None
        self._chosen: dict[str, str] = {}
        self._score: float | None = None
        return self._observe(accepted=True)

    def step(self, action: str) -> Observation:
        name, argument = parse_action(action)
        if name == "search" and self._score is None and can_search(argument):
            self._searches += 1
            self._results = self._shop.search(argument, seed=f"{self._goal.text} {self._searches}")
            self._show_results(1)
        elif name == "click" and argument in self._page.clickables:
            self._click(argument)
        else:
            return self._observe(accepted=False)
        return self._observe(accepted=True)

    def close(self) -> None:
        pass

    def _click(self, label: str) -> None:
        button = next((button for button in self._page.buttons if button.lower() == label), None)
        product = self._product
        if button == BACK:
            self._page = SEARCH_PAGE
        elif product is None and button:
            self._show_results(self._page_number + (1 if button == NEXT else -1))
        elif product is None:
            asin = next(asin for asin in self._page.asins if asin.lower() == label)
            self._product = self._shop.products[asin]
            self._page = item_page(self._product)
        elif button == PREVIOUS and BUY in self._page.buttons:
            self._show_results(self._page_number)
        elif button == PREVIOUS:
            self._page = item_page(product)
        elif button == BUY:
            self._score = self._shop.score(self._goal, product.asin, self._chosen, product.price)
            self._page = Page([f"You bought {product.asin}.", f"Score: {self._score:.2f}"])
        elif button:
            self._page = sub_page(product, button)
        else:
            # If two options have the same value, a click chooses it for the last of them, as in the original.
            name_of_value = dict(self._page.options)
            self._chosen[name_of_value[label]] = label

    def _show_results(self, number: int) -> None:
        self._page_number, self._product, self._chosen = number, None, {}
        asins = self._results[(number - 1) * RESULTS_PER_PAGE : number * RESULTS_PER_PAGE]
        self._page = results_page([self._shop.products[asin] for asin in asins], number, len(self._results))

    def _observe(self, accepted: bool) -> Observation:
        search = [SEARCH_ACTION] if self._page is SEARCH_PAGE else []
        return Observation(
            goal=self._goal.text,
            text=SEPARATOR.join(piece.strip() for piece in self._page.pieces),
            admissible=(*search, *(f"click[{label}]" for label in self._page.clickables)),
            accepted=accepted,
            done=self._score is not None,
            won=self._score == 1,
            score=self._score or 0.0,
        )


def parse_action(action: str) -> tuple[str, str]:
    r"""Splits `name[argument]` into the name and the lower-cased argument, or gives two empty strings.

    The result is that of the original's pattern `(.+)\[(.+)\]`, which takes quadratic time on a long reply.
    """
    line = action.partition("\n")[0]
    end = line.rfind("]")
    start = line.rfind("[", 1, max(end - 1, 0))
    return (line[:start], line[start + 1 : end].lower()) if start > 0 else ("", "")


def results_page(products: Sequence[Product], number: int, total: int) -> Page:
    turns = [PREVIOUS, NEXT] if number > 1 else [NEXT]
    pieces = [BACK, f"Page {number} (Total results: {total})", *turns]
    for product in products:
        pieces += filter(None, [product.asin, product.title, _price_tag(product)])
    return Page(pieces, [BACK, *turns], asins=[product.asin for product in products])


def item_page(product: Product) -> Page:
    pieces = [BACK, PREVIOUS]
    for name, values in product.options.items():
        pieces += [name, *values]
    pieces += [product.title, f"Price: {_price_tag(product)}", "Rating: N.A.", *SUB_PAGES, BUY]
    options = [(value, name) for name, values in product.options.items() for value in values]
    return Page(list(filter(None, pieces)), [BACK, PREVIOUS, *SUB_PAGES, BUY], options=options)


def sub_page(product: Product, name: str) -> Page:
    description = [product.description] if product.description else []
    pieces = {"Description": description, "Features": product.bullets, "Reviews": []}[name]
    return Page([BACK, PREVIOUS, *pieces], [BACK, PREVIOUS])


def _price_tag(product: Product) -> str:
    return " to ".join(f"${price}" for price in product.price_range)
