"""The shop that all episodes share: its goals, its search, and the score of a purchase. Playing never changes it.

The original's quirks are kept, so that scores can be compared with published ones.
"""

import dataclasses
import itertools
import math
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path

from rapidfuzz import fuzz

from pcsd_jax.envs.webshop.data import Product, read_catalogue, uniform
from pcsd_jax.envs.webshop.search import MAX_RESULTS, SearchIndex
from pcsd_jax.errors import UserError

NO_CAP = 1e6
MAX_GOALS = 500_000  # The real catalogue has 6,910.
MAX_QUERY_WORDS = 1024
MAX_QUERY_CHARS = 20_000
COLOURS = """
    alabaster apricot aqua ash asphalt azure banana beige black blue blush bordeaux bronze brown burgundy
    camel camo caramel champagne charcoal cheetah chestnut chocolate christmas coffee cognac copper coral
    cranberry cream crystal dark denim eggplant elephant espresso fuchsia gold granite grape graphite grass
    gray green grey heather indigo ivory ivy khaki lavender lemon leopard light lilac lime magenta maroon
    mauve merlot midnight mint mocha multicolor mushroom mustard natural navy nude olive orange peach pewter
    pink plum purple rainbow red rose royal rust sand sapphire seashell silver skull slate steel stone
    stonewash sunflower tan taupe teal tiger turquoise violet walnut wheat white wine yellow
""".split()  # noqa: SIM905
_WITHOUT_LATIN_1 = dict.fromkeys(range(128, 256))


@dataclasses.dataclass(frozen=True)
class Goal:
    asin: str  # The product that the goal was written for. Other products can satisfy it too.
    text: str
    attributes: Sequence[str]
    options: Mapping[str, str]
    price_cap: float


class Shop:
    def __init__(self, products: Mapping[str, Product], title_nouns: Mapping[str, Sequence[str]]) -> None:
        self.products = products
        self.goals = _make_goals(products.values())
        self.index = SearchIndex(products.values())
        self._title_nouns = title_nouns

    def search(self, query: str, seed: str = "") -> list[str]:
        """Returns the asins on all result pages, in order. `seed` decides what `<r>` draws."""
        if not can_search(query):
            return []
        first, _, rest = query.partition(" ")
        if first == "<r>":
            return sorted(self.products, key=lambda asin: uniform("random search", seed, asin))[:MAX_RESULTS]
        if first == "<c>":
            category = rest.partition(" ")[0].strip()
            return [asin for asin, product in self.products.items() if product.category == category]
        if first == "<q>":
            return [asin for asin, product in self.products.items() if product.query == rest.strip()]
        return list(self.index.rank(query))

    def score(self, goal: Goal, asin: str, options: Mapping[str, str], price: float) -> float:
        """Says from 0 to 1 how well `asin`, bought at `price` with these options, meets the goal."""
        for needed in (goal.asin, asin):
            if needed not in self.products:
                raise UserError(f"The shop has no product {needed!r}. Use an asin as `search` gives it.")
        wanted, bought = self.products[goal.asin], self.products[asin]
        kind = type_match(wanted, bought, self._title_nouns[goal.asin], self._title_nouns[asin])
        return kind * _requirements_met(goal, bought, options.values(), price)


def can_search(query: str) -> bool:
    """Refuses the queries that crash the original WebShop, and extremely long ones."""
    too_long = len(query) > MAX_QUERY_CHARS or len(query.split()) > MAX_QUERY_WORDS
    return not (too_long or query == "<c>" or query.partition(" ")[0] == "<a>")


def load_shop(data_dir: str | Path = "") -> Shop:
    """Loads the shop in a prepared folder. The default folder, "", is prepared on first use."""
    return Shop(*read_catalogue(data_dir))


def _make_goals(products: Iterable[Product]) -> dict[str, Goal]:
    """Makes a goal for each way to choose the options of a product with an instruction, and gives it an id."""
    wanted = [product for product in products if product.instruction is not None]
    if sum(math.prod(map(len, product.options.values())) for product in wanted) > MAX_GOALS:
        raise UserError(f"The catalogue's options give over {MAX_GOALS:,} goals. Use fewer options or products.")
    return {f"{product.asin}-{number}": goal for product in wanted for number, goal in enumerate(_goals(product))}


def _goals(product: Product) -> Iterator[Goal]:
    cap = _price_cap(product)
    price_text = "" if cap == NO_CAP else f", and price lower than {cap:.2f} dollars"
    names = sorted(product.options)
    for values in itertools.product(*(product.options[name] for name in names)):
        options = dict(zip(names, values, strict=True))
        option_text = ", and ".join(f"{name}: {value}" for name, value in options.items())
        text = f"{product.instruction}{' with ' if options else ''}{option_text}{price_text}"
        yield Goal(product.asin, text, product.instruction_attributes, options, cap)


def _price_cap(product: Product) -> float:
    """Takes the larger of two different draws from the next four multiples of 10, up to 990."""
    above = [cap for cap in range(10, 1000, 10) if cap > product.price][:4]
    if len(above) < 2:
        return NO_CAP
    shuffled = sorted(above, key=lambda cap: uniform("cap", product.asin, cap))
    return float(max(shuffled[:2]))


def _requirements_met(goal: Goal, bought: Product, chosen: Iterable[str], price: float) -> float:
    """Returns (attribute hits + option hits + [price ≤ cap]) / (attributes + options + 1)."""
    texts = [text.lower() for text in (bought.title, " ".join(bought.bullets), bought.description)]
    hits = [
        _matches_any(attribute, bought.attributes) or any(attribute in text for text in texts)
        for attribute in goal.attributes
    ]
    values = [_colour_in(value) or value for value in chosen]
    # The original treats a goal's option as a (name, value) pair. The pair becomes a colour only if its name or value
    # is exactly that colour. Otherwise the chosen values are compared with the whole pair, as Python prints it.
    hits += [_matches_any(_colour_in(pair) or str(pair), values) for pair in goal.options.items()]
    hits.append(price <= goal.price_cap)
    return sum(hits) / len(hits)


def type_match(wanted: Product, bought: Product, wanted_nouns: Sequence[str], bought_nouns: Sequence[str]) -> float:
    """Says whether the product is of the right kind: 0, 0.1, 0.5 or 1."""
    shared = len(set(wanted_nouns) & set(bought_nouns)) / len(wanted_nouns) if wanted_nouns else 0.2
    if shared < 0.1:
        return 0.1 if shared > 0 else 0.0
    same_category = wanted.query == bought.query or len(wanted.category_path & bought.category_path) >= 2
    return 1.0 if same_category or shared > 0.2 else 0.5


def _colour_in(where: str | tuple[str, str]) -> str | None:
    """Finds the first colour that is a substring of a text, or equal to a member of a pair."""
    return next((colour for colour in COLOURS if colour in where), None)


def _matches_any(text: str, candidates: Iterable[str]) -> bool:
    return any(round(fuzz.token_set_ratio(text, other, processor=_plain)) > 85 for other in candidates)


def _plain(text: str) -> str:
    return re.sub(r"\W", " ", text.translate(_WITHOUT_LATIN_1)).lower()
