import hashlib
import http.server
import io
import json
import zipfile

import pytest
from loopback import loopback_server

from pcsd_jax.envs import downloads
from pcsd_jax.envs.alfworld import AlfWorld, prepare
from pcsd_jax.envs.alfworld import games as alfworld_games
from pcsd_jax.errors import UserError

SPLITS = ("train", "valid_seen", "valid_unseen")


class Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.requests.append(self.path)
        if self.path not in self.server.files:
            return self.send_error(404)
        self.send_response(200)
        self.send_header("Content-Length", str(len(self.server.files[self.path]) + self.server.withheld))
        self.end_headers()
        self.wfile.write(self.server.files[self.path])


@pytest.fixture
def server(monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with loopback_server(Handler) as server:
        server.files, server.requests, server.withheld = {}, [], 0
        yield server


def archive(members):
    data = io.BytesIO()
    with zipfile.ZipFile(data, "w", zipfile.ZIP_DEFLATED) as file:
        for name, text in members.items():
            file.writestr(name, text)
    return data.getvalue()


def in_each_split(file, content):
    return {f"json_2.1.1/{split}/task/trial/{file}": json.dumps(content) for split in SPLITS}


@pytest.fixture
def release(server, monkeypatch):
    """A release of ALFWorld with one game in each split."""
    trajectories = in_each_split("traj_data.json", {"task_type": "pick_and_place_simple"})
    server.files["/json.zip"] = archive({**trajectories, **in_each_split("picture.png", "")})
    server.files["/games.zip"] = archive(in_each_split("game.tw-pddl", {"solvable": True}))
    monkeypatch.setattr(alfworld_games, "ARCHIVES", (f"{server.url}/json.zip", f"{server.url}/games.zip"))
    monkeypatch.setattr(alfworld_games, "SPLIT_SIZES", dict.fromkeys(SPLITS, 1))
    return server


def files_in(folder):
    return sorted(path.name for path in folder.rglob("*") if path.is_file() and path.suffix != ".lock")


def test_a_download_arrives_whole(server, tmp_path):
    server.files["/a"] = bytes(range(256)) * 1000
    downloads.download(f"{server.url}/a", tmp_path / "new folder" / "a")
    assert (tmp_path / "new folder" / "a").read_bytes() == server.files["/a"]
    assert files_in(tmp_path) == ["a"]


@pytest.mark.parametrize(("path", "withheld", "cause"), [("/absent", 0, "404"), ("/a", 5, "3 bytes, expected 8")])
def test_a_failed_download_leaves_the_old_file(server, tmp_path, path, withheld, cause):
    server.files["/a"], server.withheld = b"new", withheld
    (tmp_path / "a").write_text("old")
    with pytest.raises(UserError, match=cause):
        downloads.download(server.url + path, tmp_path / "a")
    assert [file.read_text() for file in tmp_path.iterdir()] == ["old"]


def test_a_download_is_kept_only_if_its_digest_matches(server, tmp_path):
    server.files["/a"] = b"new"
    with pytest.raises(UserError, match=f"SHA-256 is {hashlib.sha256(b'new').hexdigest()}"):
        downloads.download(f"{server.url}/a", tmp_path / "a", hashlib.sha256(b"published").hexdigest())
    assert files_in(tmp_path) == []
    downloads.download(f"{server.url}/a", tmp_path / "a", hashlib.sha256(b"new").hexdigest())
    assert (tmp_path / "a").read_bytes() == b"new"


def test_prepare_keeps_only_text_games_and_downloads_once(release, tmp_path):
    assert prepare(str(tmp_path)) == prepare(str(tmp_path)) == tmp_path
    assert files_in(tmp_path) == ["game.tw-pddl"] * 3 + ["traj_data.json"] * 3
    assert release.requests == ["/json.zip", "/games.zip"]


def test_prepare_completes_a_partial_folder_and_overwrites_nothing(release, tmp_path):
    own = tmp_path / "json_2.1.1/train/task/trial/game.tw-pddl"
    own.parent.mkdir(parents=True)
    own.write_text('{"solvable": true, "edited": true}')
    prepare(str(tmp_path))
    assert len(files_in(tmp_path)) == 6
    assert "edited" in own.read_text()


def test_only_listing_tasks_in_the_default_folder_downloads(release, tmp_path, monkeypatch):
    monkeypatch.setenv("ALFWORLD_DATA", str(tmp_path))
    environment = AlfWorld()
    with pytest.raises(UserError, match=r"pcsd prepare alfworld --data_dir="):
        AlfWorld(str(tmp_path)).tasks("train")
    assert release.requests == []
    assert [task.id for task in environment.tasks("train")] == ["train/task/trial/game.tw-pddl"]


@pytest.mark.parametrize(
    ("games", "cause"),
    [
        (b"<html>Sign in</html>", "damaged"),
        (archive({}), "no train games"),
        (archive({"json_2.1.1/train/../../game.tw-pddl": "{}"}), "no train games"),
        (archive({"train/task/trial/game.tw-pddl": " " * (5 << 20)}), "over the limit"),
    ],
    ids=["not a zip", "empty", "parent", "huge"],
)
def test_a_bad_archive_leaves_nothing_behind(release, tmp_path, games, cause):
    release.files["/games.zip"] = games
    with pytest.raises(UserError, match=cause):
        prepare(str(tmp_path / "data"))
    assert files_in(tmp_path) == []
    assert not (tmp_path / "data" / "json_2.1.1").exists()
