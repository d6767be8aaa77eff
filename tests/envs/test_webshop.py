import collections
import math
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from pcsd_jax.envs.protocol import Task
from pcsd_jax.envs.skills import SkillLibrary
from pcsd_jax.envs.webshop import Goal, ShopGame, WebShop, load_shop, parse_action
from pcsd_jax.envs.webshop.search import stored_length, terms, tokens
from pcsd_jax.envs.webshop.shop import type_match
from pcsd_jax.errors import UserError
from pcsd_jax.user_code import import_file

catalogue = import_file(Path(__file__).with_name("webshop_catalogue.py"))
seeded = settings(derandomize=True, database=None, deadline=None)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return catalogue.write_catalogue(tmp_path_factory.mktemp("webshop"))


@pytest.fixture(scope="module")
def webshop(folder):
    return WebShop(str(folder))


def record(asin, name, **fields):
    plain = {"full_description": "", "small_description": [""], "pricing": "", "customization_options": ""}
    shelf = {"category": "garden", "query": "rugs", "product_category": "Home › Rugs"}
    return {"asin": asin, "name": name, **plain, **shelf, **fields}


def values(*names):
    return [{"value": name} for name in names]


@pytest.fixture(scope="module")
def corner_shop(tmp_path_factory):
    options = {
        "Size ": values(" S/M ", "Large", "Large"),
        "Style": None,
        "Color": values("Navy Blue", "Red"),
        "Shape": values("Rectangular", "Red"),
    }
    products = [
        record("RUG", "Wool Rug", pricing="$12.50 - $18.00", customization_options=options, query=" Rugs "),
        record("nan", "Dropped"),
        record("ELEVENCHARS", "Dropped"),
        record("RUG", "Dropped"),
        record("MAT", "Wool Mat", full_description=" Non Slip ", small_description="Hand Wash"),
        record("BED", "Oak Bed", pricing="$1,299.00", query="beds", product_category="Home › Beds"),
        record("COT", "Oak Cot", pricing="$975.00", query="cots", product_category="Baby"),
    ]
    labels = {
        asin: {
            "attributes": ["machine washable"],
            "instruction": "Find it",
            "instruction_attributes": ["oak"],
        }
        for asin in ("RUG", "BED", "COT")
    }
    nouns = {"RUG": ["wool", "rug"], "MAT": ["wool", "mat"], "BED": ["oak", "bed"], "COT": ["oak", "cot"]}
    return load_shop(catalogue.write_files(tmp_path_factory.mktemp("corner"), products, labels, nouns))


def test_products_are_cleaned(corner_shop):
    assert list(corner_shop.products) == ["RUG", "MAT", "BED", "COT"]
    rug, mat, bed, _ = corner_shop.products.values()
    assert (rug.title, rug.query) == ("Wool Rug", "rugs")
    assert list(rug.options) == ["size", "color", "shape"]
    assert rug.options["size"] == ("s | m", "large", "large")
    assert 12.5 < rug.price < 18
    assert (mat.price, mat.bullets, bed.price) == (100.0, ("Hand Wash",), 1299.0)


def test_goal_texts(corner_shop):
    goals = corner_shop.goals
    assert collections.Counter(goal.asin for goal in goals.values()) == {"RUG": 12, "BED": 1, "COT": 1}
    assert goals["RUG-0"].text == (
        "Find it with color: navy blue, and shape: rectangular, and size: s | m, "
        f"and price lower than {goals['RUG-0'].price_cap:.0f}.00 dollars"
    )
    assert (goals["BED-0"].text, goals["BED-0"].price_cap) == ("Find it", 1e6)
    assert goals["COT-0"].text == "Find it, and price lower than 990.00 dollars"


def test_a_cap_is_the_second_to_fourth_ten_above_the_price(webshop):
    shop = webshop.shop
    assert {goal.price_cap / 10 - shop.products[goal.asin].price // 10 for goal in shop.goals.values()} == {
        2,
        3,
        4,
    }


def test_the_split_is_fixed_and_disjoint(webshop, folder):
    train, valid = webshop.tasks("train"), webshop.tasks("valid")
    assert (len(train), len(valid)) == (148, 500)
    assert not {task.text for task in train} & {task.text for task in valid}
    code = (
        "import sys; from pcsd_jax.envs.webshop import WebShop; shop = WebShop(sys.argv[1]); "
        "assert not {'jax', 'spacy', 'transformers'} & set(sys.modules); "
        "print(shop.tasks('valid'), shop.shop.search('<r>'))"
    )
    environ = {**os.environ, "PYTHONHASHSEED": "7"}
    elsewhere = subprocess.check_output([sys.executable, "-c", code, folder], text=True, env=environ)
    assert elsewhere == f"{valid} {webshop.shop.search('<r>')}\n"


def test_goals_that_read_the_same_stay_on_one_side(tmp_path):
    sizes = values(*[str(number // 3) for number in range(600)])
    products = [record("A", "Rug", customization_options={"size": sizes})]
    webshop = WebShop(str(catalogue.write_files(tmp_path, products, {"A": {"instruction": "Rug"}}, {"A": []})))
    train, valid = ({task.text for task in webshop.tasks(split)} for split in ("train", "valid"))
    assert len(train | valid) == len(train) + len(valid) == 200


def test_unknown_names_are_refused(webshop):
    with pytest.raises(UserError, match="train, valid"):
        webshop.tasks("test")
    with pytest.raises(UserError, match="no task 'x'"):
        webshop.open(Task("x", "fashion"))
    with pytest.raises(UserError, match="no product 'x'"):
        webshop.shop.score(webshop.shop.goals["B000000000-0"], "x", {}, 1.0)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("color:red, size: 3.5mm", "color:red size 3.5mm"),
        ("t-shirt 1,000 1/2 red,blue u.s.a. a.1 1.a", "t shirt 1,000 1 2 red blue u.s.a a 1 1 a"),
        ("_a_1_ __ 5'3\" kids' l'oreal", "_a_1_ 5'3 kids l'oreal"),
        ("衬衫ok シャツok ひら", "衬 衫 ok シャツ ok ひ ら"),
        ("★★shirt™ ❤\ufe0f 👩\u200d🔧 🇯🇵🇯🇵 → ½", "★ ★ shirt ™ ❤\ufe0f 👩\u200d🔧 🇯🇵 🇯🇵"),
        ("cafe\u0301.x a\u00adb a\u200bb", "cafe\u0301.x a\u00adb a b"),
    ],
)
def test_word_breaks(text, expected):
    assert list(tokens(text)) == expected.split(" ")


def test_terms():
    assert terms("The MEN'S and women’s batteries, it's possibly dying") == [
        "men",
        "women",
        "batteri",
        "possibl",
        "dy",
    ]


def test_stored_length():
    assert [stored_length(n) for n in (0, 23, 39, 40, 41, 42, 100, 1000)] == [0, 23, 39, 40, 40, 42, 96, 984]


@pytest.mark.parametrize("query", ["red shirt", "red red red shirt", "heavy duty lamps", "size", "box", "the"])
def test_ranking_follows_the_formula(webshop, query):
    documents = {}
    for asin, item in webshop.shop.products.items():
        options = ", and ".join(f"{name}: {', '.join(choices)}" for name, choices in item.options.items())
        documents[asin] = terms(f"{item.title} {item.description} {item.bullets[0]} {options}")
    mean = sum(map(len, documents.values())) / len(documents)
    scores = collections.defaultdict(float)
    for term in terms(query):
        having = {asin: words for asin, words in documents.items() if term in words}
        idf = math.log(1 + (len(documents) - len(having) + 0.5) / (len(having) + 0.5))
        for asin, words in having.items():
            count = words.count(term)
            scores[asin] += idf * count / (count + 0.9 * (0.6 + 0.4 * stored_length(len(words)) / mean))
    best = sorted(scores, key=lambda asin: (-round(scores[asin], 9), asin))[:50]
    assert webshop.shop.search(query) == best
    assert webshop.shop.index.rank(query) == pytest.approx({asin: scores[asin] for asin in best}, abs=1e-5)


def test_special_searches(corner_shop, webshop):
    assert corner_shop.search("<c> garden ignored") == ["RUG", "MAT", "BED", "COT"]
    assert corner_shop.search("<q> rugs ") == ["RUG", "MAT"]
    assert corner_shop.search("<q>") == corner_shop.search("<c>") == corner_shop.search("<a> wool") == []
    assert corner_shop.search("wool " * 1024) == ["MAT", "RUG"]
    assert len(set(webshop.shop.search("<r>"))) == 50


def test_random_searches_differ_but_replay(webshop):
    game = webshop.open(webshop.tasks("train")[0])
    first, second = game.step("search[<r>]"), game.step("search[<r>]")
    assert first != second
    game.reset()
    assert game.step("search[<r>]") == first


@pytest.mark.parametrize(
    ("attributes", "wanted", "chosen", "price", "expected"),
    [
        (["washable machine"], {}, {}, 20, 1),
        (["machine washible", "wool r", "silk"], {}, {}, 20.01, 2 / 4),
        ([], {"color": "navy blue"}, {"size": "light blue"}, 1, 1),  # any option; the colour word is blue
        ([], {"color": "navy"}, {"color": "navy blue"}, 1, 1 / 2),
        ([], {"size": "x-large"}, {"size": "large"}, 1, 1),  # a subset of the words
        ([], {"size": "large"}, {"size": "xx-large"}, 1, 1 / 2),
        ([], {"shape": "rectangular"}, {"shape": "rectangular"}, 1, 1 / 2),  # becomes tan
        ([], {"style": "decor"}, {"style": "deécor"}, 1, 1),
        ([], {"size": "large"}, {}, 1, 1 / 2),
    ],
)
def test_score(corner_shop, attributes, wanted, chosen, price, expected):
    assert corner_shop.score(Goal("RUG", "", attributes, wanted, 20.0), "RUG", chosen, price) == expected


def test_score_of_another_product(corner_shop):
    goal = Goal("RUG", "", ["non slip", "hand wash", "machine washable"], {}, 200.0)
    assert corner_shop.score(goal, "MAT", {}, 100.0) == 3 / 4
    assert corner_shop.score(goal, "BED", {}, 100.0) == 0


@pytest.mark.parametrize(
    ("other", "nouns", "expected"),
    [
        ("MAT", "b", 0),
        ("MAT", "a" * 11, 0.1),
        ("MAT", "a" * 10, 1),
        ("BED", "a" * 10, 0.5),
        ("BED", "a" * 5, 0.5),
        ("BED", "", 0.5),
        ("BED", "a" * 4, 1),
    ],
)
def test_type_match(corner_shop, other, nouns, expected):
    assert type_match(corner_shop.products["RUG"], corner_shop.products[other], nouns, ["a"]) == expected


def play(shop, *actions, options=None):
    game = ShopGame(shop, Goal("RUG", "Find it", [], options or {}, 20.0))
    return [game.reset(), *map(game.step, actions)][-1]


@pytest.mark.parametrize(
    ("clicks", "text", "labels"),
    [
        (
            [],
            "Page 1 (Total results: 2);Next >;RUG;Wool Rug;$12.5 to $18.0;MAT;Wool Mat;$100.0",
            "next >;rug;mat",
        ),
        (["Next >", "next >"], "Page 3 (Total results: 2);< Prev;Next >", "< prev;next >"),
        (
            ["rug", "red"],
            "< Prev;size;s | m;large;large;color;navy blue;red;shape;rectangular;red;Wool Rug;"
            "Price: $12.5 to $18.0;Rating: N.A.;Description;Features;Reviews;Buy Now",
            "< prev;description;features;reviews;buy now;s | m;large;navy blue;red;rectangular",
        ),
        (["rug", "description"], "< Prev", "< prev"),
        (["rug", "features"], "< Prev;", "< prev"),
        (["mat", "description"], "< Prev;Non Slip", "< prev"),
        (["mat", "reviews"], "< Prev", "< prev"),
    ],
)
def test_pages(corner_shop, clicks, text, labels):
    seen = play(corner_shop, "search[<q> Rugs]", *(f"click[{label}]" for label in clicks))
    assert seen.text.split(" [SEP] ") == ["Back to Search", *text.split(";")]
    assert seen.admissible == tuple(f"click[{label}]" for label in ["back to search", *labels.split(";")])
    assert seen.accepted


def test_back_to_search(corner_shop):
    seen = play(corner_shop, "search[rug]", "click[rug]", "click[back to search]")
    assert seen == play(corner_shop)
    assert (seen.goal, seen.text, seen.admissible) == ("Find it", "Search", ("search[<your query>]",))


@pytest.mark.parametrize(
    ("detour", "score"),
    [
        (["click[features]", "click[< prev]"], 1),
        (["click[red]"], 1),  # listed under color and shape, it sets the shape
        (["click[< prev]", "click[rug]"], 0.5),
        (["search[rug]", "click[rug]"], 0.5),
        (["search[<c>]"], 1),
    ],
)
def test_what_keeps_the_chosen_options(corner_shop, detour, score):
    actions = ["search[rug]", "click[rug]", "click[navy blue]", *detour, "click[buy now]"]
    seen = play(corner_shop, *actions, options={"color": "navy blue"})
    assert (seen.done, seen.score, seen.won) == (True, score, score == 1)
    after = play(corner_shop, *actions, "search[rug]", options={"color": "navy blue"})
    assert (after.done, after.score, after.accepted) == (True, score, False)


@pytest.mark.parametrize(
    "action",
    [
        *["", "search[]", "search[<c>]", "search[<a> x]", "click[search]", "click[mat]", "click[ buy now ]"],
        *["CLICK[buy now]", " click[buy now]", "click[buy now] click[red]", "\nclick[buy now]"],
        pytest.param(f"search[{'rug ' * 1025}]", id="1025 words"),
        pytest.param(f"search[{'_' * 10**6}]", id="a huge word"),
        pytest.param("[" * 10**6, id="brackets"),
    ],
)
def test_nonsense_changes_nothing(corner_shop, action):
    before = play(corner_shop, "search[rug]", "click[rug]")
    after = play(corner_shop, "search[rug]", "click[rug]", action)
    assert (after.text, after.admissible, after.done) == (before.text, before.admissible, False)
    assert not after.accepted


@pytest.mark.parametrize("piece", ["y", "_", "\u200d", "\u0301", "_\u0301", "a.", "\ud800", "\0"])
def test_odd_searches_find_nothing(corner_shop, piece):
    assert "Total results: 0" in play(corner_shop, f"search[{piece * 9000}ed]").text


@seeded
@given(st.text("[]aB\n", max_size=9))
def test_actions_parse_as_the_originals_pattern(action):
    match = re.match(r"(.+)\[(.+)\]", action)
    assert parse_action(action) == ((match[1], match[2].lower()) if match else ("", ""))


def test_searching_for_the_goal_and_clicking_its_options_wins(webshop):
    for task in webshop.tasks("train")[:20]:
        goal, game = webshop.shop.goals[task.id], webshop.open(task)
        game.step(f"search[{game.reset().goal}]")
        for label in (goal.asin, *goal.options.values()):
            assert game.step(f"click[{label}]").accepted
        assert game.step("click[buy now]").won


@pytest.mark.parametrize(
    ("text", "heading"),
    [
        ("Find me slim fit men's dress shirts", "Clothing"),
        ("Find me women's boots with rubber sole", "Footwear"),
        ("Find me easy clean chairs", "Furniture and home goods"),  # holds "hair", but not as a word
        ("Find me hair masks", "Beauty and personal care"),
        ("Find me gold plated HDMI cables", "Electronics"),
        ("Find me meat snacks", "Food and drink"),
        ("Find me something", "Other products"),
    ],
)
def test_skills_follow_the_text_and_never_the_type(webshop, text, heading):
    library = SkillLibrary.load(webshop.skills_dir)
    assert len(webshop.type_labels) == 5
    for department in webshop.type_labels:
        skills = library.for_task(Task("id", department, text))
        assert re.findall(r"^# (.*)", skills, re.MULTILINE) == ["Shopping: general rules", heading]
