"""The data folder. Downloads come from a local server, and a stand-in tags the titles."""

import functools
import http.server
import json
import socket
import sys
import threading
import types
from pathlib import Path

import pytest

from pcsd_jax.envs.webshop import WebShop, catalogue, data, load_shop, prepare
from pcsd_jax.errors import UserError
from pcsd_jax.import_paths import import_file

write_catalogue = import_file(Path(__file__).with_name("webshop_catalogue.py")).write_catalogue
PRODUCTS, LABELS, NOUNS = "items_shuffle_1000.json", "items_ins_v2_1000.json", "title_nouns.json"


@pytest.fixture(autouse=True)
def served(tmp_path, monkeypatch):
    """The folder that downloads come from."""
    folder = write_catalogue(tmp_path / "served")
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=folder)
    with http.server.HTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        for name, (_, kind) in data.SOURCES.items():
            monkeypatch.setitem(data.SOURCES, name, (f"http://127.0.0.1:{server.server_port}/{name}", kind))
        monkeypatch.setenv("HOME", str(tmp_path / "home"))
        monkeypatch.delenv("XDG_CACHE_HOME", raising=False)
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        yield folder
        server.shutdown()


@pytest.fixture(autouse=True)
def spacy(monkeypatch):
    def tag(title):
        words = title.split()
        tags = ["PROPN", *["ADJ"] * (len(words) - 2), "NOUN"]
        return [types.SimpleNamespace(text=word, pos_=pos) for word, pos in zip(words, tags, strict=True)]

    tagger = types.SimpleNamespace(pipe=lambda titles: map(tag, titles))
    module = types.SimpleNamespace(load=lambda name, exclude: tagger)
    monkeypatch.setitem(sys.modules, "spacy", module)
    return module


def contents(folder):
    return {path.name: json.loads(path.read_text()) for path in folder.iterdir() if path.name != ".lock"}


def test_the_default_folder_prepares_itself_once(served, tmp_path, monkeypatch):
    assert len(load_shop("").products) == 72
    assert contents(tmp_path / "home/.cache/pcsd-jax/webshop") == contents(served)
    monkeypatch.setitem(sys.modules, "spacy", None)
    monkeypatch.setitem(sys.modules, "gdown", None)
    assert prepare() == tmp_path / "home/.cache/pcsd-jax/webshop"


def test_the_default_folder_follows_the_cache_variable(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "caches"))
    assert prepare() == tmp_path / "caches/pcsd-jax/webshop"


def test_a_folder_with_the_two_files_is_only_tagged(served, tmp_path, monkeypatch):
    folder = write_catalogue(tmp_path / "mine")
    (folder / NOUNS).unlink()
    monkeypatch.setitem(sys.modules, "gdown", None)
    assert contents(prepare(str(folder))) == contents(served)


@pytest.mark.parametrize("missing", [[PRODUCTS], [NOUNS], [PRODUCTS, LABELS, NOUNS]])
def test_a_named_folder_is_never_filled_unasked(served, missing):
    for name in missing:
        (served / name).unlink()
    with pytest.raises(UserError, match=f"{missing[-1]}.*launch/prepare.py webshop --data_dir={served}"):
        WebShop(str(served))
    assert len(list(served.iterdir())) == 3 - len(missing)


@pytest.mark.parametrize("reply", [None, "<html>Quota exceeded</html>", '{"B000000000": {"attr'])
def test_a_failed_download_leaves_no_file_and_can_be_retried(served, tmp_path, reply):
    whole = (served / LABELS).read_text()
    (served / LABELS).unlink()
    if reply:
        (served / LABELS).write_text(reply)
    with pytest.raises(UserError, match=f"from a browser as {tmp_path / 'new' / LABELS}"):
        prepare(tmp_path / "new")
    assert list(contents(tmp_path / "new")) == [PRODUCTS]
    (served / LABELS).write_text(whole)
    assert contents(prepare(tmp_path / "new")) == contents(served)


def test_a_failed_connection_says_what_to_do(tmp_path, monkeypatch):
    def refuse(*args, **kwargs):
        raise ConnectionError("no route")

    monkeypatch.setattr("gdown.download", refuse)
    with pytest.raises(UserError, match="no route\nTry again later"):
        prepare(tmp_path / "new")


def test_a_silent_server_is_given_up(tmp_path, monkeypatch):
    monkeypatch.setattr(data, "SILENCE_SECONDS", 0.1)
    with socket.create_server(("127.0.0.1", 0)) as silent:
        monkeypatch.setitem(data.SOURCES, PRODUCTS, (f"http://127.0.0.1:{silent.getsockname()[1]}/", list))
        with pytest.raises(UserError, match=r"timed out.*\nTry again later"):
            prepare(tmp_path / "new")


def test_a_missing_tagger_gets_its_command_before_any_download(spacy, tmp_path, monkeypatch):
    def no_model(name, exclude):
        raise OSError("[E050] Can't find model")

    spacy.load = no_model
    with pytest.raises(UserError, match="-m spacy download en_core_web_sm"):
        prepare(tmp_path / "new")
    monkeypatch.setitem(sys.modules, "spacy", None)
    with pytest.raises(UserError, match=r"-m pip install spacy && .* -m spacy download en_core_web_sm"):
        prepare(tmp_path / "new")
    assert not contents(tmp_path / "new")


def test_a_file_is_no_folder(served):
    with pytest.raises(UserError, match="Give another --data_dir"):
        prepare(served / PRODUCTS)


@pytest.mark.parametrize("use", [prepare, load_shop])
def test_impossible_paths_are_named(use, tmp_path):
    with pytest.raises(UserError, match="unknown home folder"):
        use("~no-such-user/shop")
    with pytest.raises(UserError, match=str(tmp_path)):
        use(tmp_path / ("x" * 300))


@pytest.mark.parametrize(
    ("name", "old", "new", "message"),
    [
        (PRODUCTS, "}]", "", "is damaged"),
        (PRODUCTS, '"name"', '"title"', "Product 1 .* name should be of type str but is missing"),
        (PRODUCTS, '"$', '"$x$', "pricing is"),
        (PRODUCTS, '"value": "Red"', '"value": 3', "value should be of type str but is of type int"),
        (PRODUCTS, '"asin": "', '"asin": "TOO LONG', "has no products"),
        (LABELS, '"attributes": [', '"attributes": [[], ', "an entry of attributes"),
        (LABELS, '"instruction":', '"note":', "gives 0 goals"),
        (NOUNS, "B000000003", "B", "does not fit the products.*B000000003.*prepare.py"),
    ],
)
def test_damaged_data_is_named(served, name, old, new, message):
    (served / name).write_text((served / name).read_text().replace(old, new))
    with pytest.raises(UserError, match=message):
        WebShop(str(served))


def test_limits(served, monkeypatch):
    products = json.loads((served / PRODUCTS).read_text())
    products[0]["customization_options"] = {str(name): [{"value": "a"}, {"value": "b"}] for name in range(40)}
    (served / PRODUCTS).write_text(json.dumps(products))
    with pytest.raises(UserError, match="over 500,000 goals"):
        load_shop(served)
    monkeypatch.setattr(catalogue, "MAX_FILE_BYTES", 1000)
    with pytest.raises(UserError, match="over the limit"):
        load_shop(served)
