"""Search-QA's config, shrunk by flags, through the whole trainer."""

import itertools
import json
from pathlib import Path

import pytest
from chat_models import write_chat_model
from tiny import launch

from pcsd_jax.runs.folder import Workdir
from pcsd_jax.runs.metrics import read_metrics
from pcsd_jax.user_code import import_file

serving = import_file(Path(__file__).parents[1] / "envs/retrieval_server.py").serving

pytestmark = pytest.mark.slow

SHRUNK = {
    "env.dialogue": "chat",
    "env.max_turns": 2,
    "env.actors": 1,
    "env.retriever_wait": 1,
    "rollout.tasks": 1,
    "rollout.group_size": 2,
    "rollout.max_prompt_tokens": 1024,
    "rollout.max_response_tokens": 4,
    "train.updates": 2,
    "eval.episodes": 1,
    "checkpoint.every": 0,
}


def test_a_server_that_stays_down_stops_the_run_and_loses_nothing(tmp_path, monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    for split in ("train", "test"):
        record = {"question": f"How tall is the {split} tower?", "golden_answers": ["41 metres"], "data_source": "nq"}
        (tmp_path / f"{split}.jsonl").write_text(json.dumps(record))
    # A random model never writes a search, so this parser makes one of every reply.
    (tmp_path / "parser.py").write_text("def parse(reply):\n    return '<search>lighthouse</search>', True\n")
    fields = SHRUNK | {
        "model.path": write_chat_model(tmp_path / "model"),
        "env.data_dir": tmp_path,
        "dialogue.parser": f"{tmp_path}/parser.py:parse",
    }

    def train(server):
        flags = [f"--config.{name}={value}" for name, value in (fields | {"env.retriever_url": server.url}).items()]
        return launch("train", "--config=search_qa", f"--workdir={tmp_path / 'run'}", *flags)

    with serving(lambda query, count: ["It is 41 metres tall."]) as first:
        # It answers the check at the start, and two turns each of one validation and two training episodes.
        first.failures = itertools.chain([None] * 7, itertools.repeat(503))
        stopped = train(first)
    assert stopped.returncode == 2 and f"{first.url} gave no result" in stopped.stderr
    assert "Traceback" not in stopped.stderr

    with serving(lambda query, count: ["It is 41 metres tall."], field="queries") as second:
        resumed = train(second)
    assert resumed.returncode == 0, resumed.stderr
    assert len(second.requests) == 7  # These are the check, the second update and the last validation.
    rows = read_metrics(Workdir(tmp_path / "run"))
    assert [row["update"] for row in rows] == [0, 1, 2] and "val/success/NQ" in rows[-1]
