import json

import pytest

from pcsd_jax.envs.protocol import Task
from pcsd_jax.episodes import Episode, summarise
from pcsd_jax.runs.scores import episode_record, format_result, summarise_records


def records(*outcomes, repeats=1):
    """Each outcome has an episode's type and fields. The repeats of a task follow each other."""
    return [episode_record(Episode(Task(str(n // repeats), kind), 0, **x)) for n, (kind, x) in enumerate(outcomes)]


def printed(episodes, metrics=()):
    result = {"split": "valid", "skills": False, "model": "m", "update": 0, "repeats": 1, "temperature": 1}
    result |= {"truncation": {}, "turns": {}, "metrics": dict(metrics), "episodes": episodes}
    return format_result(result | {"summary": summarise_records(episodes, {})})


WON, LOST, UNSCORED = {"won": True, "score": 1.0}, {"won": False}, {"won": None, "unscored": True}


def test_without_a_success_the_score_keeps_its_own_scale():
    episodes = records(*(("a", {"won": None, "score": x}) for x in (5, 55, 90, 95)), repeats=2)
    overall = summarise_records(episodes, {})["Overall"]
    assert overall["score"] == 61.25 and not {"success", "interval", "pass@2"} & overall.keys()
    assert printed(episodes).splitlines()[-1].split() == ["Overall", "4", "61.250"]


def test_a_failed_episode_is_lost_and_an_unscored_one_is_neither_won_nor_in_the_score():
    episodes = records(
        ("a", WON), ("a", UNSCORED), ("a", {"failure": "It raised."}), ("a", LOST), *[("b", UNSCORED)] * 2, repeats=2
    )
    summary = json.loads(json.dumps(summarise_records(episodes, {}), allow_nan=False))
    overall = summary["Overall"]
    assert [overall[name] for name in ("success", "score", "pass@2")] == pytest.approx([1 / 6, 1 / 3, 1 / 3])
    assert (overall["failed"], overall["unscored"], summary["b"]["score"]) == (1, 3, None)
    assert "1 episodes failed" in printed(episodes)
    assert "3 got no score" in printed(records(*[("a", UNSCORED)] * 3))


def test_an_evaluation_counts_unscored_episodes_as_trainings_validation_does():
    episodes = [Episode(Task(str(n), "a"), n, **fields) for n, fields in enumerate([WON] * 7 + [UNSCORED] * 13)]
    evaluated, validated = (
        summarise_records(list(map(episode_record, episodes)), {})["Overall"],
        summarise(episodes, {}),
    )
    assert (evaluated["success"], evaluated["score"]) == (validated["success"], validated["score"]) == (0.35, 1)


def test_greedy_repeats_have_no_pass_at_k():
    episodes = records(*[("a", WON)] * 4, repeats=4)
    assert "pass@4" in summarise_records(episodes, {})["Overall"]
    assert not any("pass@" in name for row in summarise_records(episodes, {}, greedy=True).values() for name in row)


def test_the_mean_of_the_sources_is_given_beside_the_overall_one():
    episodes = records(("nq", WON), *[("hotpotqa", LOST)] * 3)
    mean, overall = (line.split() for line in printed(episodes).splitlines()[-2:])
    assert (mean, overall[:3]) == (["Mean", "of", "types", "50.0", "50.0"], ["Overall", "4", "25.0"])


def test_escape_codes_in_names_stay_text():
    assert "\x1b" not in printed(records(("\x1b[2J", WON)), {"\x1b[2J": 1.0})
