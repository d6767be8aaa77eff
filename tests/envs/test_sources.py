"""Data as it is published: several files, folders, and the hub."""

import hashlib
import http.server
import json
import os
import subprocess
import sys
import urllib.parse

import numpy as np
import pyarrow.csv
import pytest
from loopback import loopback_server

from pcsd_jax.envs.dataset import Dataset
from pcsd_jax.errors import UserError
from pcsd_jax.settings import load_config, resolved

ROWS = [{"prompt": f"Count to {number}.", "answer": f"00{number}"} for number in range(4)]
REWARD = "pcsd_jax.envs.dataset.reading:correct"


def as_csv(rows):
    return "prompt,answer\n" + "".join(f"{row['prompt']},{row['answer']}\n" for row in rows)


def rows_of(data):
    data = data if isinstance(data, tuple) else str(data)
    return [task.data for task in Dataset(data, REWARD, data).tasks("train")]


@pytest.fixture(autouse=True)
def private_cache(tmp_path, monkeypatch):
    monkeypatch.setattr("datasets.config.HF_DATASETS_CACHE", tmp_path / "cache")


def test_several_files_are_joined(tmp_path):
    (tmp_path / "a.csv").write_text(as_csv(ROWS[:2]))
    (tmp_path / "b, c.json").write_text(json.dumps(ROWS[2:]))
    (tmp_path / "b.json").write_text(json.dumps(ROWS[2:]))
    assert rows_of(f"{tmp_path}/a.csv, {tmp_path}/b.json") == ROWS
    assert rows_of((f"{tmp_path}/a.csv", f"{tmp_path}/b, c.json")) == ROWS
    assert rows_of(f"['{tmp_path}/a.csv','{tmp_path}/b.json']") == ROWS
    assert rows_of(tmp_path / "b, c.json") == ROWS[2:]


def test_a_folders_shards_are_joined_but_never_its_splits(tmp_path):
    (folder := tmp_path / "shards").mkdir()
    for number in range(2):
        (folder / f"train-{number}.csv").write_text(as_csv(ROWS[number : number + 1]))
    assert rows_of(folder) == rows_of(folder / "train-*.csv") == ROWS[:2]
    pyarrow.csv.write_csv(pyarrow.Table.from_pylist(ROWS[2:]), folder / "test-0.csv")
    assert (rows_of(f"{folder}:train"), rows_of(f"{folder}:test")) == (ROWS[:2], ROWS[2:])
    with pytest.raises(UserError, match=r"has the splits \['train', 'test'\]"):
        rows_of(folder)
    odd = folder.rename(tmp_path / "[2027] shards")
    assert rows_of(odd / "train-*.csv") == rows_of(f"{odd}:train") == ROWS[:2]


@pytest.mark.parametrize("other", ["aime_test.csv", "train.csv", "b.jsonl"])
def test_no_file_of_a_folder_is_left_out_without_a_word(tmp_path, other):
    (folder := tmp_path / "data").mkdir()
    (folder / "a.csv").write_text(as_csv(ROWS))
    (folder / other).write_text(as_csv(ROWS) if other.endswith(".csv") else json.dumps(ROWS[0]))
    with pytest.raises(UserError, match="would be left out"):
        rows_of(folder)


def test_what_the_datasets_library_saved(tmp_path):
    import datasets

    rows = [row | {"info": [{f"key{number}": number}]} for number, row in enumerate(ROWS)]
    text = datasets.Value("string")
    features = datasets.Features(prompt=text, answer=text, info=datasets.List(datasets.Json()))
    data = datasets.Dataset.from_list(rows, features)
    data.save_to_disk(tmp_path / "one", num_shards=2)
    datasets.load_from_disk(tmp_path / "one").shuffle(0)  # This leaves a cache file in the folder.
    datasets.DatasetDict(train=data.select([0]), test=data.select([3, 1])).save_to_disk(tmp_path / "[two]")
    data.to_parquet(tmp_path / "rows.parquet")
    assert rows_of(tmp_path / "one") == rows_of(tmp_path / "rows.parquet") == rows
    assert rows_of(f"{tmp_path}/[two]:test") == [rows[3], rows[1]]


def test_a_transform_is_kept_and_arrays_become_lists():
    import datasets

    def rows_in(data):
        return rows_of(resolved(load_config("dataset", {"env.train_data": data})).env.train_data)

    data = datasets.Dataset.from_list(ROWS).with_transform(lambda batch: {**batch, "answer": batch["prompt"]})
    assert [row["answer"] for row in rows_in(data)] == [row["prompt"] for row in ROWS]
    chat = [{"role": "user", "content": "Count."}]
    assert rows_in([{"prompt": np.array(chat), "answer": "1"}]) == [{"prompt": chat, "answer": "1"}]


@pytest.mark.parametrize(
    ("name", "cause"),
    [("owner/name", "add its split"), ("rows.csv", "does not exist"), ("./no:train", "no such folder")],
)
def test_a_mistyped_path_is_not_sought_on_the_hub(tmp_path, monkeypatch, name, cause):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(UserError, match=cause):
        rows_of(name)


COMMIT = "c0ffee" + "0" * 34
CARD = """---
configs:
- config_name: easy
  data_files: [{split: train, path: easy/train-*}, {split: test, path: easy/test-*}]
- config_name: hard
  data_files: [{split: train, path: hard/train-*}]
---
"""
FILES = {"README.md": CARD, "hard/train-0.csv": as_csv(ROWS), "easy/test-0.csv": as_csv(ROWS[3:])}
FILES |= {"easy/train-0.csv": as_csv(ROWS[:2]), "easy/train-1.csv": as_csv(ROWS[2:3])}


class Hub(http.server.BaseHTTPRequestHandler):
    """Serves the one data set owner/counting."""

    def do_GET(self):
        self.server.requests.append((self.command, self.path, self.headers["User-Agent"]))
        path = urllib.parse.unquote(urllib.parse.urlsplit(self.path).path)
        kind, _, name = [*path.partition("/owner/counting/")[2].split("/", 2), "", ""][:3]
        entries = [{"type": "file", "path": x, "size": len(text), "oid": COMMIT} for x, text in FILES.items()]
        entries += [{"type": "directory", "path": x, "oid": COMMIT} for x in ("easy", "hard")]
        if kind == "resolve":
            body = FILES.get(name)
        elif kind == "tree":
            whole = "recursive=true" in self.path.lower()
            below = [x for x in entries if x["path"].startswith(name) and x["path"] != name]
            body = json.dumps([x for x in below if whole or os.path.dirname(x["path"]) == name])
        elif kind == "paths-info":
            asked = urllib.parse.parse_qs(self.rfile.read(int(self.headers["Content-Length"])).decode())["paths"]
            body = json.dumps([x for x in entries if x["path"] in asked])
        else:
            body = json.dumps({"id": "owner/counting", "sha": COMMIT}) if "owner/counting" in path else None
        self.send_response(404 if body is None else 200)
        if body is None:
            self.send_header("X-Error-Code", "EntryNotFound" if "owner/counting" in path else "RepoNotFound")
        content = (body or "").encode()
        self.send_header("X-Repo-Commit", COMMIT)
        self.send_header("ETag", f'"{hashlib.sha1(content).hexdigest()}"')
        self.send_header("Content-Length", str(len(content)))
        self.end_headers()
        self.wfile.write(b"" if self.command == "HEAD" else content)

    do_HEAD = do_POST = do_GET

    def log_message(self, *_):
        pass


# The libraries read the hub's address when they are imported, so this runs in a process of its own.
FROM_HUB = f"""
import json, os, sys

def stay_on_this_machine(event, arguments):
    if event == "socket.getaddrinfo" and arguments[0] != "127.0.0.1":
        os._exit(9)

sys.addaudithook(stay_on_this_machine)
from pcsd_jax.envs.dataset import Dataset
from pcsd_jax.errors import UserError

environment = Dataset("owner/counting:easy:train", "{REWARD}", "owner/counting@main:easy:test")
assert "datasets" not in sys.modules, "An actor gets this far."
print(json.dumps([[task.data for task in environment.tasks(split)] for split in ("train", "valid")]))
for name in sys.argv[1:]:
    try:
        Dataset(name, "{REWARD}").tasks("train")
    except UserError as error:
        print(error)
"""


def test_a_hub_data_set_loads_and_nothing_is_reported(tmp_path):
    def load(*mistakes, **more):
        clean = {key: x for key, x in os.environ.items() if not key.startswith("HF_") and "proxy" not in key.lower()}
        env = clean | {"HF_ENDPOINT": hub.url, "HF_HOME": str(tmp_path), "XDG_CACHE_HOME": str(tmp_path)} | more
        command = [sys.executable, "-c", FROM_HUB, *mistakes]
        return subprocess.run(command, env=env, check=True, stdout=subprocess.PIPE, text=True).stdout.splitlines()

    with loopback_server(Hub) as hub:
        hub.requests = []
        rows, no_subset, no_split, unknown = load("owner/counting:train", "owner/counting:hard:test", "owner/no:train")
    assert json.loads(rows) == [ROWS[:3], ROWS[3:]]
    assert "'easy', 'hard'" in no_subset and "['train']" in no_split and "owner/no" in unknown
    assert not [path for _, path, agent in hub.requests if "/owner/" not in path or "torch" in agent]
    assert not any("resolve" in path and "hard/" in path for _, path, _ in hub.requests)
    assert load(HF_HUB_OFFLINE="1") == [rows]
