"""Config fields: their flags, their rules, and how they come back from a run's folder."""

import json

import pytest

from pcsd_jax.configs import base
from pcsd_jax.errors import UserError
from pcsd_jax.settings import check_config, load_config, override, restore_config
from pcsd_jax.user_code import split_paths


@pytest.mark.parametrize(
    ("default", "text", "expected"),
    [
        ((), "wandb, mine.py:Logger", ("wandb", "mine.py:Logger")),
        (("a",), "", ()),
        ((), "('a', 'b,c')", ("a", "b,c")),
        ((), "('a')", ("a",)),
        ((1, 2), "3,4,5", (3, 4, 5)),
        ((0.5,), "[1.5, 2.5]", (1.5, 2.5)),
        ([True], "false", [False]),
    ],
)
def test_a_flag_sets_a_tuple(default, text, expected):
    config = base.get_config()
    with config.unlocked():
        config.env.items_of_mine = default
    assert override(config, {"env.items_of_mine": text}).env.items_of_mine == expected


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"log.loggers": "(wandb"}, "a list such as"),
        ({"log.loggers": "[1]"}, "a tuple of names"),
        ({"loss.clip_high": "-1"}, "above 0"),
        ({"rollout.slots": 10**8}, "limit of 100,000"),
        ({"rollout.group_size": 10**8}, "limit of 100,000"),
        ({"rollout.tasks": 10**4, "rollout.group_size": 10**4}, "limit of 1,000,000"),
        ({"sft.data": "chats.jsonl", "train.minibatch_rows": 10**9}, "minibatch_rows .*limit of 1,000,000"),
        ({"sft.data": "chats.jsonl", "rollout.tasks": 10**4, "rollout.group_size": 10**4}, "limit of 1,000,000"),
        ({"loss.clip": None}, "is None"),
        ({"train.decay": "cosine"}, "at which update the decay ends"),
        ({"train.decay": "linear", "train.decay_updates": 5, "train.warmup_updates": 5}, "more than"),
        ({"train.decay_updates": 5}, "nothing decays"),
        ({"teacher": "ema", "teacher_path": "other"}, "Drop one"),
    ],
)
def test_an_impossible_value_is_named(fields, message):
    with pytest.raises(UserError, match=message):
        check_config(load_config("quickstart", fields))


def test_a_huge_value_may_still_mean_never_or_all():
    names = ("train.updates", "train.minibatch_rows", "env.max_turns", "env.history", "eval.every", "checkpoint.keep")
    config = load_config("quickstart", dict.fromkeys(names, 10**9))
    check_config(config)
    assert config.train.minibatch_rows == 10**9


def test_a_config_comes_back_from_json_and_shares_nothing_with_others():
    config = load_config("quickstart", {"log.loggers": "a,b", "loss.clip_high": "0.28"})
    assert restore_config(json.loads(json.dumps(config.to_dict()))).to_dict() == config.to_dict()
    assert base.get_config().loss.clip_high is None


@pytest.mark.parametrize("form", ["{},{}", " {} , {},", "('{}', '{}')"])
def test_import_paths_are_split_at_commas_but_not_at_one_in_a_folders_name(form):
    paths = ["/Runs, old/mine.py:correct", "trl.rewards:accuracy_reward"]
    assert split_paths(form.format(*paths)) == paths
