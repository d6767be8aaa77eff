"""A saved run whose texts would break a careless page."""

import gzip
import json
import re

import pytest

from pcsd_jax.runs.episode_log import episodes_file
from pcsd_jax.runs.folder import FORMAT, Workdir
from pcsd_jax.settings import load_config

TOKENS = ["<think>", "</script>", "<script>document.title = 'ran'</script>", "<!--<script>", "<img src=x> EPISODE_DATA"]
GAP = [0.8, 0.7, 0.6, -0.2, 0.9]


def write_run(folder, method="pcsd", advantage=1.0, **first_turn):
    text, gap = "".join(TOKENS), None if method == "grpo" else GAP
    turn = {"observation": text, "prompt": text, "tokens": TOKENS, "gap": gap, "weight": gap and [0.25] * 5}
    turn |= {"valid_format": True, "admissible": False, "advantage": advantage}
    short = turn | {"tokens": ["a"], "gap": gap and [-1.0], "weight": gap and [0.25]}
    turn |= first_turn
    for each in (turn, short):
        ids = list(range(len(each["tokens"])))
        each |= {"prompt_ids": [0], "response_ids": ids, "sampler_logp": ids, "response": text, "action": ""}
        each |= {"prompt_cut": False, "response_cut": False}
    episode = {"format": FORMAT, "goal": text, "last_observation": text, "won": True, "reward": 10.0}
    episode |= {"task": {"id": "task", "type": "pick"}, "score": 1.0}
    records = [
        episode | {"group": group, "turns": turns} for group, turns in [(0, [turn, short]), (0, [turn]), (1, [short])]
    ]
    run = Workdir(folder)
    run.write_json("config.json", {"config": load_config("alfworld", {"method": method}).to_dict()})
    run.write(episodes_file(3), gzip.compress("\n".join(map(json.dumps, records)).encode()))
    return str(folder)


def data_of(page):
    """As a browser reads it: up to the first closing tag."""
    text = re.search(r'<script id="data" type="application/json">(.*?)</script', page)[1]
    assert "<" not in text
    return json.loads(text, parse_constant=pytest.fail)
