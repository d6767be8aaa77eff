"""Reads WebShop's two files into products."""

import dataclasses
import json
import re
import shlex
from collections.abc import Mapping
from pathlib import Path
from typing import Any, TypeVar

from pcsd_jax.envs.text_files import read_text
from pcsd_jax.envs.webshop.draws import uniform
from pcsd_jax.errors import UserError, command_line

PRODUCTS_FILE = "items_shuffle_1000.json"
INSTRUCTIONS_FILE = "items_ins_v2_1000.json"
MAX_FILE_BYTES = 64 * 2**20  # The larger file has 4.5 MB.
PRICE_WHEN_MISSING = 100.0

T = TypeVar("T")


@dataclasses.dataclass(frozen=True)
class Product:
    asin: str
    title: str
    description: str
    bullets: tuple[str, ...]
    price_range: tuple[float, ...]  # What the page shows: one price, or the two ends of a range.
    price: float  # What a purchase costs, which lies within the range.
    options: Mapping[str, tuple[str, ...]]
    category: str
    query: str  # The search by which WebShop's authors collected the product.
    category_path: frozenset[str]
    attributes: tuple[str, ...]
    instruction: str | None
    instruction_attributes: tuple[str, ...]


def read_json(path: Path, kind: type[T]) -> T:
    text = read_text(path, "WebShop data", MAX_FILE_BYTES)
    try:
        return _expect(json.loads(text), kind, "the top level")
    except (ValueError, RecursionError) as error:
        raise UserError(f"{path} is damaged: {error}. {how_to_replace(path)}") from error


def prepare_command(folder: Path) -> str:
    return f"`{command_line('prepare')} webshop --data_dir={shlex.quote(str(folder))}`"


def how_to_replace(path: Path) -> str:
    return f"Delete it and run {prepare_command(path.parent)}."


def read_products(folder: Path) -> dict[str, Product]:
    """The products by asin, in the file's order."""
    records = read_json(folder / PRODUCTS_FILE, list)
    labels = read_json(folder / INSTRUCTIONS_FILE, dict)
    products: dict[str, Product] = {}
    for number, record in enumerate(records, 1):
        try:
            asin = _field(record, "asin", str)
            if asin != "nan" and len(asin) <= 10 and asin not in products:
                products[asin] = _product(record, _expect(labels.get(asin, {}), dict, "its instructions"))
        except ValueError as error:
            raise UserError(
                f"Product {number} in {folder / PRODUCTS_FILE} and {INSTRUCTIONS_FILE} is damaged: {error}. "
                f"Fix it, or delete both and run {prepare_command(folder)}."
            ) from error
    if not products:
        raise UserError(f"{folder / PRODUCTS_FILE} has no products. {how_to_replace(folder / PRODUCTS_FILE)}")
    return products


def _product(record: dict[str, Any], labels: dict[str, Any]) -> Product:
    bullets = record.get("small_description")
    instruction = labels.get("instruction")
    prices = _prices(_expect(record.get("pricing") or "", str, "pricing"))
    return Product(
        asin=record["asin"],
        title=_field(record, "name", str),
        description=_field(record, "full_description", str),
        bullets=strings([bullets] if isinstance(bullets, str) else bullets, "small_description"),
        price_range=prices,
        price=prices[0] + (prices[-1] - prices[0]) * uniform("price", record["asin"]),
        options=_options(_expect(record.get("customization_options") or {}, dict, "customization_options")),
        category=_field(record, "category", str),
        query=_field(record, "query", str).lower().strip(),
        category_path=frozenset(part.strip() for part in _field(record, "product_category", str).split("›")),
        attributes=strings(labels.get("attributes", []), "attributes"),
        instruction=None if instruction is None else _expect(instruction, str, "instruction"),
        instruction_attributes=strings(labels.get("instruction_attributes") or [], "instruction_attributes"),
    )


def _prices(pricing: str) -> tuple[float, ...]:
    if not pricing:
        return (PRICE_WHEN_MISSING,)
    amounts = [re.sub(r"[^\d.]", "", part) for part in pricing.split("$")[1:3]]
    if not amounts or not all(re.fullmatch(r"\d{1,9}(\.\d*)?|\.\d+", amount) for amount in amounts):
        raise ValueError(f"pricing is {pricing[:40]!r}, not like '$9.99' or '$9.99 - $19.99'")
    return tuple(map(float, amounts))


def _options(choices: dict[str, Any]) -> dict[str, tuple[str, ...]]:
    return {
        name.lower().strip(): tuple(
            _field(choice, "value", str).strip().replace("/", " | ").lower()
            for choice in _expect(values, list, f"option {name!r}")
        )
        for name, values in choices.items()
        if values is not None
    }


def strings(values: Any, what: str) -> tuple[str, ...]:
    return tuple(_expect(value, str, f"an entry of {what}") for value in _expect(values, list, what))


def _field(record: Any, name: str, kind: type[T]) -> T:
    return _expect(_expect(record, dict, f"the entry that should hold {name}").get(name), kind, name)


def _expect(value: Any, kind: type[T], what: str) -> T:
    if not isinstance(value, kind):
        found = "missing" if value is None else f"of type {type(value).__name__}"
        raise ValueError(f"{what} should be of type {kind.__name__} but is {found}")
    return value
