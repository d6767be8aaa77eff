"""A stand-in for the Hugging Face hub on this machine, from which the real client downloads single files."""

import contextlib
import functools
import hashlib
import http.server
from pathlib import Path

from huggingface_hub import constants
from loopback import loopback_server


class Files(http.server.SimpleHTTPRequestHandler):
    def end_headers(self):
        if (file := Path(self.translate_path(self.path))).is_file():
            self.send_header("ETag", hashlib.sha256(file.read_bytes()).hexdigest())
            self.send_header("X-Repo-Commit", file.parent.name)
        super().end_headers()


@contextlib.contextmanager
def serving_hub(folder, monkeypatch):
    """Serves folder/datasets/OWNER/NAME/resolve/COMMIT/FILE. The client has read its environment variables already."""
    with loopback_server(functools.partial(Files, directory=folder)) as server:
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        for name, value in {
            "ENDPOINT": server.url,
            "HUGGINGFACE_CO_URL_TEMPLATE": server.url + "/{repo_id}/resolve/{revision}/{filename}",
            "HF_HUB_CACHE": str(folder.with_name("hub cache")),
            "HF_HUB_OFFLINE": False,
            "HF_HUB_DISABLE_TELEMETRY": True,
            "HF_HUB_DISABLE_IMPLICIT_TOKEN": True,
        }.items():
            monkeypatch.setattr(constants, name, value)
        yield
