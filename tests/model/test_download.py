"""A model named by its hub name, fetched by the real client from a hub on this machine."""

import hashlib
import json
import os
import subprocess
import sys
from http.server import BaseHTTPRequestHandler
from urllib.parse import urlsplit

import pytest
from loopback import loopback_server

COMMIT = "c" * 40
WANTED = {"config.json": b"{}", "model.safetensors": b"weights", "lora_adapter/adapter_config.json": b'{"r": 1}'}
FILES = WANTED | {"pytorch_model.bin": b"pickle", "checkpoint-5/model.safetensors": b"old weights"}
FETCH = "import sys; from pcsd_jax.model.folder import find_folder; print(find_folder(sys.argv[1]))"


class Hub(BaseHTTPRequestHandler):
    """Has all of us/whole, and only the tag v1 of us/tagged. Of us/unlisted it lacks the files, as a mirror may."""

    def do_HEAD(self):
        self.send_headers()

    def do_GET(self):
        self.wfile.write(self.send_headers())

    def send_headers(self):
        body = self.pages().get(urlsplit(self.path).path, b"")
        self.send_response(200 if body else 404)
        self.send_header("Content-Length", len(body))
        self.send_header("ETag", hashlib.sha1(body).hexdigest())
        self.send_header("X-Repo-Commit", COMMIT)
        self.end_headers()
        return body

    def pages(self):
        tree = [{"type": "file", "path": name, "size": len(body), "oid": COMMIT} for name, body in FILES.items()]
        pages = {}
        for model in ("us/whole", "us/tagged"):
            pages |= {f"/{model}/resolve/{COMMIT}/{name}": body for name, body in FILES.items()}
            pages[f"/api/models/{model}/tree/{COMMIT}"] = json.dumps(tree).encode()
        for model, revision in (("us/whole", "main"), ("us/unlisted", "main"), ("us/tagged", "v1")):
            summary = {"id": model, "sha": COMMIT, "siblings": [{"rfilename": name} for name in FILES]}
            pages[f"/api/models/{model}/revision/{revision}"] = json.dumps(summary).encode()
            if revision == "main":
                pages[f"/api/models/{model}"] = json.dumps(summary).encode()
        return pages

    def log_message(self, *_):
        pass


@pytest.fixture
def fetch(tmp_path):
    """Downloads in a new process, because the client reads its address and its cache folder when it is imported."""
    with loopback_server(Hub) as server:
        env = {name: value for name, value in os.environ.items() if not name.startswith(("HF_", "HUGGING"))}
        env |= {"HF_ENDPOINT": server.url, "HF_HOME": str(tmp_path)}
        env |= {"HF_HUB_DISABLE_TELEMETRY": "1", "no_proxy": "127.0.0.1"}
        yield lambda name: subprocess.run(
            [sys.executable, "-c", FETCH, name], env=env, capture_output=True, text=True, timeout=120
        )


def test_only_the_files_that_are_needed_are_downloaded(fetch, tmp_path):
    result = fetch("us/whole")
    assert result.returncode == 0, result.stderr
    folder = tmp_path / "hub/models--us--whole/snapshots" / COMMIT
    assert result.stdout.strip() == str(folder)
    assert {file.relative_to(folder).as_posix(): file.read_bytes() for file in folder.rglob("*.*")} == WANTED


def test_a_name_can_pin_a_revision(fetch, tmp_path):
    assert fetch("us/tagged@v1").stdout.strip() == str(tmp_path / "hub/models--us--tagged/snapshots" / COMMIT)


def test_a_failed_download_names_the_cause_and_the_fix(fetch):
    message = fetch("us/unlisted").stderr.splitlines()[-1]
    assert "UserError: 'us/unlisted' is not a folder" in message and "404" in message and "give its folder" in message
