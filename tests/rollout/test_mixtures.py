"""Mixtures and validation sets, through the library's own entry points."""

import dataclasses
import json
import shutil

import jax
import numpy as np
import pytest
from tiny import ROOT, reproducible, tiny_config, tiny_spec, write_model

import pcsd_jax as pcsd
from pcsd_jax.envs.protocol import EpisodeFailed
from pcsd_jax.episodes import Episode
from pcsd_jax.mixtures import part_configs
from pcsd_jax.settings import fixed_fields, override, resolved, restore_config
from pcsd_jax.training.environments import Environments


def corridor_and_coins(model):
    """The second part is made of objects, as in a notebook. Its task ids are also the corridor's."""

    class Toss:
        def __init__(self, task):
            self.value = int(task.id.removeprefix("train/").removeprefix("valid/"))

        def reset(self):
            return pcsd.Observation("wait", "left", ())

        def step(self, action):
            return pcsd.Observation("wait", action, (), won=None, score=20.0 + self.value, reward=0.25)

        def close(self):
            pass

    class Coins:
        validation_splits, type_labels = ("valid",), {"coin": "Coin"}

        def tasks(self, split):
            return [pcsd.Task(f"{split}/{number}", "coin", privileged="hint") for number in range(4)]

        def open(self, task):
            return Toss(task)

    coins = tiny_config(model, env__max_turns=2, env__dialogue="chat", reward__win=2.0)
    coins.env.name, coins.dialogue.parser = Coins(), lambda reply: ("heads", True)
    config = pcsd.mix({"corridor": tiny_config(model), "coins": coins}, weights={"corridor": 2})
    return override(config, {"rollout.max_prompt_tokens": 200})


def test_each_part_plays_by_its_own_rules_and_is_reported_by_name(tiny_model):
    with pcsd.Trainer(corridor_and_coins(tiny_model), jax.devices()[:1]) as trainer:
        episodes = trainer.score(trainer.play())
        metrics = trainer.step(episodes)
        validated = trainer.validate()[1]
    assert sorted(episode.task.source for episode in episodes) == ["coins"] * 4 + ["corridor"] * 8
    for episode in episodes:
        context = episode.turns[0].views["teacher"].context.before_template.strip()
        if episode.task.source == "coins":
            assert [turn.action for turn in episode.turns] == ["heads"] * 2 and context == "hint"
            assert episode.reward == 2 * (20 + int(episode.task.id.removeprefix("coins/train/"))) + 0.5
            first, second = episode.turns
            assert second.prompt_ids[: len(first.prompt_ids)].tolist() == first.prompt_ids.tolist()
        else:
            assert episode.reward == 10 * episode.won and "heads" not in episode.turns[0].action
            assert (ROOT / f"tests/corridor/skills/{episode.task.type}.md").read_text().strip() in context
    assert {"train/corridor/success", "train/coins/score/Coin"} <= set(metrics)
    assert not {"train/success", "train/coins/success", "val/success"} & {*metrics, *validated}
    assert validated["val/coins/score"] == 21.5
    assert validated["val/score"] == pytest.approx((21.5 + validated["val/corridor/score"]) / 2)


def test_a_stored_mixture_gives_back_each_parts_config(tiny_model):
    plain = tiny_config(tiny_model)
    mixed = restore_config(json.loads(resolved(pcsd.mix({"only": plain})).to_json()))
    assert part_configs(mixed)["only"].to_dict() == plain.to_dict()
    assert [task.id for task in Environments(mixed).tasks("only/unseen")] == [f"only/unseen/{n}" for n in range(3)]


def test_a_field_that_the_parts_own_is_refused_outside_them_and_checked_within_them():
    config = pcsd.load_config("mixture", {"parts.webshop.env.data_dir": "/moved"})
    assert fixed_fields(config) == fixed_fields(pcsd.load_config("mixture"))
    assert [own.env.max_turns for own in part_configs(config).values()] == [50, 15]
    for field, value, cause in [
        ("env.max_turns", 3, "parts.NAME.env.max_turns"),
        ("parts.webshop.env.max_turns", 0, "above 0"),
        ("parts.webshop.weight", 0, "above 0"),
    ]:
        with pytest.raises(pcsd.UserError, match=cause):
            resolved(pcsd.load_config("mixture", {field: value}))


def test_several_validation_sets_each_have_a_curve_and_count_equally(tiny_model, monkeypatch):
    config = tiny_config(tiny_model)
    plain = Environments(config)
    monkeypatch.setattr(type(plain.parts[""].environment), "validated_splits", ("valid", "unseen"), raising=False)
    environments = Environments(config)
    jobs = environments.validation_jobs()
    assert jobs[:8] == plain.validation_jobs() and len({job.group for job in jobs}) == 6 + 3
    wins = [job.task.id.startswith("unseen") for job in jobs]
    episodes = [Episode(job.task, job.group, won=won, score=won) for job, won in zip(jobs, wins, strict=True)]
    episodes[0] = dataclasses.replace(episodes[0], won=None, unscored=True)
    means = environments.summarise_validation(episodes)
    assert (means["valid/success"], means["unseen/success/Near"], means["success"], means["score"]) == (0, 1, 0.5, 0.5)
    assert environments.fingerprints()["tasks"] != plain.fingerprints()["tasks"]


@pytest.mark.slow
def test_a_task_that_always_raises_is_left_out_and_the_run_resumes(tiny_model, tmp_path, warnings, short_pauses):
    corridor = type(Environments(tiny_config(tiny_model)).parts[""].environment)

    class Broken(corridor):
        def open(self, task):
            return 1 / 0 if task.id.endswith("/0") else super().open(task)

    config = tiny_config(tiny_model, rollout__tasks=10, rollout__group_size=2, eval__episodes=6, eval__every=1)
    config.env.name = Broken
    for config.train.updates in (1, 2):
        rows = pcsd.train(config, str(tmp_path), jax.devices()[:1])
    assert [(row.get("train/failed"), row["val/failed"]) for row in rows] == [(None, 1), (2, 1), (2, 1)]
    assert all(row["val/success"] <= 5 / 6 for row in rows) and np.isfinite(rows[2]["loss/total"])
    assert "'train/0'. The first: In the last of 4 tries, it raised ZeroDivisionError" in warnings.text


@pytest.mark.slow
def test_alfworld_and_webshop_train_together_resume_exactly_and_get_a_table_each(real_data, tmp_path, warnings):
    model = write_model(tmp_path / "model", dataclasses.replace(tiny_spec("qwen2"), vocab=452))
    for file in (ROOT / "pcsd_jax/alfworld_small/base").glob("tokenizer*"):
        shutil.copy(file, model)
    fields = {"model.path": str(model), "env.actors": 1, "eval.episodes": 2, "train.learning_rate": 1e-3}
    fields |= {"rollout.tasks": 3, "rollout.group_size": 2, "rollout.max_response_tokens": 4, "rollout.slots": 4}
    fields |= {"rollout.max_prompt_tokens": 1500}
    for name, turns in (("alfworld", 2), ("webshop", 1)):
        skills = shutil.copytree(ROOT / "envs" / name / "skills", tmp_path / name)
        for file in skills.glob("*.md"):  # Whole skills would only make the test slower.
            file.write_text(file.read_text("utf-8")[:100], "utf-8")
        own = {"data_dir": str(real_data / name), "max_turns": turns, "skills_dir": str(skills)}
        fields |= {f"parts.{name}.env.{field}": value for field, value in own.items()}

    def train(folder, updates):
        config = pcsd.load_config("mixture", fields | {"train.updates": updates, "eval.every": 1})
        return list(map(reproducible, pcsd.train(config, str(tmp_path / folder), jax.devices()[:1])))

    whole = train("whole", 2)
    train("resumed", 1)
    assert train("resumed", 2) == whole
    assert (whole[2]["train/alfworld/turns"], whole[2]["train/webshop/turns"], whole[2]["train/failed"]) == (2, 1, 0)
    weights = []
    for folder in ("whole", "resumed"):
        with pcsd.load_agent(tmp_path / folder) as agent:
            weights.append(jax.device_get(agent.policy))
    jax.tree.map(np.testing.assert_array_equal, *weights)

    results = pcsd.evaluate(tmp_path / "whole")
    splits = [result["split"] for result in results]
    assert splits[:2] == ["alfworld/valid_seen", "alfworld/valid_unseen"] and splits[2].startswith("webshop/")
    assert "Heat" in results[0]["summary"] and "Heat" not in results[2]["summary"]
    assert len(list((tmp_path / "whole/evaluations").glob("*.json"))) == len(splits)
    assert all(f"{split}, without skills" in warnings.text for split in splits)


def test_validation_stops_if_most_of_one_part_fails(tiny_model):
    config = corridor_and_coins(tiny_model)
    coins = config.parts.coins.env.name

    class Away(type(coins)):
        def open(self, task):
            raise EpisodeFailed("The judge is away.")

    config.parts.coins.env.name = Away()
    with pcsd.Trainer(config, jax.devices()[:1]) as trainer, pytest.raises(pcsd.UserError, match=r"8 of 8.*is away"):
        trainer.validate()
