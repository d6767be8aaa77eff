"""The real catalogue, against results recorded from the original WebShop."""

import collections
import copy
import dataclasses
import json
import lzma
import shutil

import pytest

from pcsd_jax.envs.conformance import check_environment
from pcsd_jax.envs.webshop import SEPARATOR, Goal, ShopGame, WebShop, prepare

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def webshop(real_data):
    return WebShop(str(real_data / "webshop"))


def recorded(expected_dir, name, count):
    with lzma.open(expected_dir / f"webshop_{name}.jsonl.xz") as lines:
        records = [json.loads(line) for line in lines]
    assert len(records) == count
    return records


def as_goal(goal):
    return Goal(goal["asin"], goal["instruction_text"], goal["attributes"], goal["goal_options"], goal["price_upper"])


def test_rankings(webshop, expected_dir):
    for case in recorded(expected_dir, "search", 540):
        assert webshop.shop.search(case["query"]) == case["asins"], case["query"]
        scores = list(webshop.shop.index.rank(case["query"]).values())
        assert scores == pytest.approx(case["scores"], abs=1e-3), case["query"]


def test_scores(webshop, expected_dir):
    for case in recorded(expected_dir, "rewards", 2250):
        purchase = case["bought_asin"], case["chosen_options"], case["true_price"]
        assert webshop.shop.score(as_goal(case["goal"]), *purchase) == case["score"], case


def assert_same_page(seen, original):
    assert seen.text == original["observation"].partition(seen.goal + SEPARATOR)[2]
    search = ["search[<your query>]"] if original["has_search_bar"] else []
    clicks = [f"click[{label}]" for label in original["clickables"] if label != "search"]
    assert list(seen.admissible) == search + clicks


def test_episodes(webshop, expected_dir):
    for episode in recorded(expected_dir, "episodes", 398):
        shop = copy.copy(webshop.shop)
        if asin := episode["bought_asin"]:
            repriced = dataclasses.replace(shop.products[asin], price=episode["true_price"])
            shop.products = {**shop.products, asin: repriced}
        game = ShopGame(shop, as_goal(episode["goal"]))
        assert_same_page(game.reset(), episode["start"])
        for step in episode["steps"]:
            seen = game.step(step["action"])
            assert (seen.done, seen.score) == (step["done"], step["score"]), episode["id"]
            if not seen.done:
                assert_same_page(seen, step)


def test_goals_are_the_originals_but_for_the_drawn_cap(webshop, expected_dir):
    def without_cap(goal):
        text = goal.text.partition(", and price lower than")[0]
        return goal.asin, text, tuple(goal.attributes), tuple(goal.options.items())

    ours = set(map(without_cap, webshop.shop.goals.values()))
    assert {without_cap(as_goal(case["goal"])) for case in recorded(expected_dir, "rewards", 2250)} <= ours


def test_split(webshop):
    train, valid = webshop.tasks("train"), webshop.tasks("valid")
    assert (len(webshop.shop.goals), len(train), len(valid)) == (6910, 6410, 500)
    assert not {task.text for task in train} & {task.text for task in valid}


def test_buying_exactly_what_was_asked_loses_458_goals(webshop):
    shop = webshop.shop
    won = collections.Counter(
        shop.score(goal, goal.asin, goal.options, shop.products[goal.asin].price) == 1 for goal in shop.goals.values()
    )
    assert won[False] == 458


def test_conformance(webshop):
    check_environment(webshop)


def test_tagging(real_data, tmp_path):
    pytest.importorskip("en_core_web_sm", reason="run `python -m spacy download en_core_web_sm`")
    for file in (real_data / "webshop").glob("items_*.json"):
        shutil.copy(file, tmp_path)
    ours = json.loads((prepare(tmp_path) / "title_nouns.json").read_text())
    assert ours == json.loads((real_data / "webshop" / "title_nouns.json").read_text())
