"""WebShop's data folder: fetching its two files, tagging the titles' nouns, and reading them into products."""

import contextlib
import dataclasses
import hashlib
import json
import os
import re
import shlex
import shutil
import sys
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from pcsd_jax.envs.downloads import hub_file
from pcsd_jax.envs.text_files import read_text
from pcsd_jax.errors import UserError, cache_folder, command_line, user_path
from pcsd_jax.files import staged

PRODUCTS_FILE, INSTRUCTIONS_FILE, NOUNS_FILE = "items_shuffle_1000.json", "items_ins_v2_1000.json", "title_nouns.json"
SPACY_MODEL = "en_core_web_sm"
# The authors' own links to Google Drive are reported gone. These Hugging Face data sets hold copies of their files.
COPIES = (
    ("YWZBrandon/webshop-data", "ce990fff5aee388db2706f07820c578ab68e0453"),
    ("HongbangYuan/webshop", "0129d4a81dbdb827e76afd20a1e2c38b61098613"),
)
SHA256 = {
    PRODUCTS_FILE: "30a4765c3a327af72d9a9a95a6b2486d516f0fa1d3ecd83681901ce82a21b269",
    INSTRUCTIONS_FILE: "f88a36314a397b53b3d9c3fa5878e5f7b26d35019a51ec83fbedeca61a948f6f",
}
MAX_FILE_BYTES = 64 * 2**20  # The larger file has 4.5 MB.
PRICE_WHEN_MISSING = 100.0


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


def uniform(*key: object) -> float:
    """Draws a number in [0, 1) by hashing `key`, so that no process, machine or Python version can change it."""
    digest = hashlib.sha256("\0".join(map(str, key)).encode(errors="surrogatepass")).digest()
    return int.from_bytes(digest[:6], "big") / 2**48


def prepare(data_dir: str | Path = "") -> Path:
    """Adds to the folder whichever of the three files it lacks, checks them, and returns the folder."""
    folder = user_path(data_dir or cache_folder("webshop"))
    missing = _missing(folder)
    # The tagger is loaded first, so that a user who lacks it hears of that before any download.
    tagger = _load_tagger() if NOUNS_FILE in missing else None
    try:
        for name in missing:
            with staged(folder / name) as draft:
                if name == NOUNS_FILE:
                    draft.write_text(json.dumps(_tag_nouns(_read_products(folder), tagger)), encoding="utf-8")
                else:
                    shutil.copyfile(_fetch(name, folder), draft)
    except OSError as error:
        raise UserError(f"Cannot write to {folder}: {error}. Give another --data_dir.") from error
    read_catalogue(folder)
    return folder


def read_catalogue(data_dir: str | Path) -> tuple[dict[str, Product], dict[str, tuple[str, ...]]]:
    """Returns the products by asin, in the file's order, and the nouns of each one's title.

    Only the default folder is prepared unasked. If a folder that the user named lacks files, it is likely mistyped.
    """
    folder = user_path(data_dir or cache_folder("webshop"))
    if missing := ", ".join(_missing(folder)):
        if data_dir:
            raise UserError(f"{folder} lacks WebShop's {missing}. Check env.data_dir, or run {_command(folder)}.")
        prepare()
    products = _read_products(folder)
    with _reading(folder, NOUNS_FILE) as nouns:
        return products, {asin: tuple(nouns[asin]) for asin in products}


def _missing(folder: Path) -> list[str]:
    return [name for name in (*SHA256, NOUNS_FILE) if not os.path.isfile(folder / name)]


def _fetch(name: str, folder: Path) -> Path:
    failures = []
    for dataset, revision in COPIES:
        try:
            return hub_file(dataset, revision, name, SHA256[name])
        except UserError as error:
            failures.append(str(error))
    advice = f"If you can get WebShop's {name} another way, save it as {folder / name} and run this again."
    raise UserError("\n".join([*failures, advice]))


def _load_tagger() -> Any:
    try:
        import spacy  # It takes seconds to import, and only preparing the data needs it.

        return spacy.load(SPACY_MODEL, exclude=["lemmatizer", "ner"])
    except (ImportError, OSError) as error:
        raise UserError(
            f"Tagging WebShop's titles needs spaCy and its model {SPACY_MODEL}. "
            f"Run `{shlex.quote(sys.executable)} -m spacy download {SPACY_MODEL}`, "
            f"or with conda `conda install -c conda-forge spacy-model-{SPACY_MODEL}`."
        ) from error


def _tag_nouns(products: Mapping[str, Product], tagger: Any) -> dict[str, list[str]]:
    titles = tagger.pipe(product.title for product in products.values())
    return {
        asin: [token.text.lower() for token in title if token.pos_ in ("NOUN", "PROPN")]
        for asin, title in zip(products, titles, strict=True)
    }


def _command(folder: Path) -> str:
    return f"`{command_line('prepare')} webshop --data_dir={shlex.quote(str(folder))}`"


@contextlib.contextmanager
def _reading(folder: Path, name: str) -> Iterator[Any]:
    """Yields a JSON file's content, and blames the file if the block finds it to have another form."""
    try:
        yield json.loads(read_text(folder / name, "WebShop data", MAX_FILE_BYTES))
    except (AttributeError, LookupError, RecursionError, TypeError, ValueError) as error:
        fix = f"Delete it and run {_command(folder)}."
        raise UserError(f"{folder / name} is damaged ({error!r:.200}). {fix}") from error


def _read_products(folder: Path) -> dict[str, Product]:
    with _reading(folder, INSTRUCTIONS_FILE) as content:
        labels = {asin: dict(label) for asin, label in content.items()}
    products: dict[str, Product] = {}
    with _reading(folder, PRODUCTS_FILE) as records:
        for record in records:
            if (asin := record["asin"]) != "nan" and len(asin) <= 10 and asin not in products:
                products[asin] = _product(record, labels.get(asin, {}))
    return products


def _product(record: dict[str, Any], labels: dict[str, Any]) -> Product:
    bullets, prices = record["small_description"], _prices(record.get("pricing"))
    options = {
        name.lower().strip(): tuple(choice["value"].strip().replace("/", " | ").lower() for choice in choices)
        for name, choices in (record.get("customization_options") or {}).items()
        if choices is not None
    }
    return Product(
        asin=record["asin"],
        title=record["name"],
        description=record["full_description"],
        bullets=(bullets,) if isinstance(bullets, str) else tuple(bullets),
        price_range=prices,
        price=prices[0] + (prices[-1] - prices[0]) * uniform("price", record["asin"]),
        options=options,
        category=record["category"],
        query=record["query"].lower().strip(),
        category_path=frozenset(part.strip() for part in record["product_category"].split("›")),
        attributes=tuple(labels.get("attributes", ())),
        instruction=labels.get("instruction"),
        instruction_attributes=tuple(labels.get("instruction_attributes") or ()),
    )


def _prices(pricing: str | None) -> tuple[float, ...]:
    """Reads a text like "$9.99" or "$9.99 - $19.99"."""
    if not pricing:
        return (PRICE_WHEN_MISSING,)
    return tuple(float(re.sub(r"[^\d.]", "", part)) for part in pricing.split("$")[1:3])
