import dataclasses

import pytest
from viewer_run import TOKENS, data_of, write_run

from pcsd_jax.analysis.viewer import episode_page, records_page
from pcsd_jax.episodes import Context
from pcsd_jax.errors import UserError
from pcsd_jax.runs.episode_log import as_episode, read_records
from pcsd_jax.runs.folder import Workdir


def test_the_page_holds_the_text_as_data_with_both_weightings(tmp_path):
    page = episode_page(write_run(tmp_path))
    turn, short = data_of(page)["episodes"][0]["turns"]
    assert turn["tokens"] == TOKENS and "innerHTML" not in page and "://" not in page
    assert turn["pcsd"] == [0.945, 0.953, 0.935, 0.592, 0.989]
    assert turn["sdar"] == [0.982, 0.971, 0.953, 0.269, 0.989]
    assert (turn["variance"][3], turn["blend"][3], turn["trend"][3]) == pytest.approx((0.3025, 0.561, 1), abs=1e-3)
    assert short["pcsd"] == [0.007]


def test_the_page_opens_on_the_runs_own_weights_and_holds_its_contexts(tmp_path):
    contexts = {"teacher": {"before_template": "", "before_reply": "</script>"}, "other": {"in_message": "</script>"}}
    own = {"weight": [0.9, 1, 1, 1, 1.1], "token_advantages": [0.9, 1, 1, 1, 1.1], "contexts": contexts}
    data = data_of(episode_page(write_run(tmp_path, "mine.py:method", **own)))
    turn, short = data["episodes"][0]["turns"]
    assert [mode["field"] for mode in data["modes"]] == ["weight", "token_advantages", "gap", "pcsd", "sdar"]
    assert data["modes"][0]["scale"] == [0.25, 1, 1.75] and "not used" in data["modes"][3]["label"]
    assert turn["weight"] == turn["token_advantages"] == own["weight"] and short["token_advantages"] == [1]
    assert turn["contexts"] == [["teacher view, before_reply", 0], ["other view, in_message", 0]]
    assert data["texts"] == ["</script>"] and short["contexts"] == []


def test_earlier_turns_are_shown_and_read_back(tmp_path):
    context = Context(earlier_turns=(("user", "A"), ("assistant", "B")), prompt="C", earlier_reply="D")
    run = write_run(tmp_path, contexts={"teacher": dataclasses.asdict(context)})
    assert data_of(episode_page(run))["texts"] == ["user: A\n\nassistant: B", "C", "D"]
    assert as_episode(read_records(Workdir(run), 3)[0]).turns[0].contexts == {"teacher": context}


def test_an_old_log_of_rlsd_does_not_pass_sdars_weights_off_as_its_own(tmp_path):
    assert data_of(episode_page(write_run(tmp_path, "rlsd")))["modes"][0]["field"] == "gap"


def test_episodes_that_were_not_trained_on_show_no_numbers(tmp_path):
    records = read_records(Workdir(write_run(tmp_path, "grpo")), 3)
    del records[0]["turns"][0]["advantage"], records[0]["turns"][0]["gap"]
    data = data_of(records_page(records, "evaluated"))
    assert (data["title"], data["modes"]) == ("evaluated", [])
    assert all("advantage" not in turn for episode in data["episodes"] for turn in episode["turns"])


def test_a_number_that_is_not_finite_leaves_the_page_readable(tmp_path):
    page = episode_page(write_run(tmp_path, advantage=float("nan")))
    assert data_of(page)["episodes"][0]["turns"][0]["advantage"] == "NaN"


def test_a_run_without_a_teacher_has_a_page_but_no_weights(tmp_path):
    assert "pcsd" not in data_of(episode_page(write_run(tmp_path, "grpo")))["episodes"][0]["turns"][0]
    with pytest.raises(UserError, match=r"It has: \[3\]"):
        episode_page(str(tmp_path), 2)


def test_failed_and_unscored_episodes_and_turn_rewards_reach_the_page(tmp_path):
    run = Workdir(write_run(tmp_path, reward=0.25))
    first, second, third = read_records(run, 3)
    records = [first, second | {"unscored": True}, third | {"failure": "It raised.", "turns": [], "goal": ""}]
    rewarded, unscored, failed = data_of(records_page(records, "", run.config()))["episodes"]
    assert rewarded["turns"][0]["reward"] == 0.25 and unscored["unscored"]
    assert (failed["failure"], failed["goal"]) == ("It raised.", "task")
