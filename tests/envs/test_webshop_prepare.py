"""The data folder. Downloads come from a local server, and a stand-in tags the titles."""

import hashlib
import json
import shutil
import sys
import types
from pathlib import Path

import pytest
from hub_files import serving_hub

from pcsd_jax.envs.webshop import WebShop, data, load_shop, prepare
from pcsd_jax.errors import UserError
from pcsd_jax.user_code import import_file

write_catalogue = import_file(Path(__file__).with_name("webshop_catalogue.py")).write_catalogue
PRODUCTS, LABELS, NOUNS = "items_shuffle_1000.json", "items_ins_v2_1000.json", "title_nouns.json"


def copy_of(name, number, tmp_path):
    """Where the local server keeps the file `name` of the first or second Hugging Face data set."""
    dataset, revision = data.COPIES[number]
    return tmp_path / "hub/datasets" / dataset / "resolve" / revision / name


@pytest.fixture(autouse=True)
def served(tmp_path, monkeypatch):
    """A prepared folder, whose two downloaded files a local server offers as both copies."""
    folder = write_catalogue(tmp_path / "served")
    for name in (PRODUCTS, LABELS):
        monkeypatch.setitem(data.SHA256, name, hashlib.sha256((folder / name).read_bytes()).hexdigest())
        for number in (0, 1):
            copy_of(name, number, tmp_path).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(folder / name, copy_of(name, number, tmp_path))
    with serving_hub(tmp_path / "hub", monkeypatch):
        monkeypatch.setenv("HOME", str(tmp_path / "home"))
        monkeypatch.delenv("XDG_CACHE_HOME", raising=False)
        yield folder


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
    return {path.name: json.loads(path.read_text()) for path in folder.iterdir()}


def test_the_default_folder_prepares_itself_once(served, tmp_path, monkeypatch):
    assert len(load_shop("").products) == 72
    assert contents(tmp_path / "home/.cache/pcsd-jax/webshop") == contents(served)
    monkeypatch.setitem(sys.modules, "spacy", None)
    shutil.rmtree(tmp_path / "hub")
    assert prepare() == tmp_path / "home/.cache/pcsd-jax/webshop"


def test_the_default_folder_follows_the_cache_variable(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "caches"))
    assert prepare() == tmp_path / "caches/pcsd-jax/webshop"


def test_a_folder_with_the_two_files_is_only_tagged(served, tmp_path):
    folder = write_catalogue(tmp_path / "mine")
    (folder / NOUNS).unlink()
    shutil.rmtree(tmp_path / "hub")
    assert contents(prepare(str(folder))) == contents(served)


@pytest.mark.parametrize("missing", [[PRODUCTS], [NOUNS], [PRODUCTS, LABELS, NOUNS]])
def test_a_named_folder_is_never_filled_unasked(served, missing):
    for name in missing:
        (served / name).unlink()
    with pytest.raises(UserError, match=f"{missing[-1]}.*pcsd prepare webshop --data_dir={served}"):
        WebShop(str(served))
    assert len(list(served.iterdir())) == 3 - len(missing)


@pytest.mark.parametrize(("reply", "cause"), [(None, "404"), ("<html>Sign in</html>", "SHA-256"), ("{}", "SHA-256")])
def test_a_bad_copy_is_refused_and_the_other_is_tried(served, tmp_path, reply, cause):
    for number in (0, 1):
        copy_of(LABELS, number, tmp_path).unlink()
        if reply:
            copy_of(LABELS, number, tmp_path).write_text(reply)
    with pytest.raises(UserError, match=f"(?s)YWZBrandon.*{cause}.*HongbangYuan.*{cause}.*{tmp_path / 'new' / LABELS}"):
        prepare(tmp_path / "new")
    assert list(contents(tmp_path / "new")) == [PRODUCTS]
    shutil.copy(served / LABELS, copy_of(LABELS, 1, tmp_path))
    assert contents(prepare(tmp_path / "new")) == contents(served)


def test_the_fingerprint_follows_the_products_and_not_the_folder(served, tmp_path):
    other = shutil.copytree(served, tmp_path / "other")
    original = WebShop(str(served)).fingerprint("valid")
    assert WebShop(str(other)).fingerprint("valid") == original
    products = json.loads((other / PRODUCTS).read_text())
    products[0]["full_description"] += " Now in blue."
    (other / PRODUCTS).write_text(json.dumps(products))
    assert WebShop(str(other)).fingerprint("valid") != original


def test_a_missing_tagger_gets_its_command_before_any_download(spacy, tmp_path):
    def no_model(name, exclude):
        raise OSError("[E050] Can't find model")

    spacy.load = no_model
    with pytest.raises(UserError, match="-m spacy download en_core_web_sm"):
        prepare(tmp_path / "new")
    assert not (tmp_path / "new").exists()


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
        (PRODUCTS, '"name"', '"title"', "is damaged.*name"),
        (PRODUCTS, '"$', '"$x$', "is damaged"),
        (PRODUCTS, '"value": "Red"', '"value": 3', "is damaged"),
        (PRODUCTS, '"asin": "', '"asin": "TOO LONG', "gives 0 goals"),
        (LABELS, '"instruction":', '"note":', "gives 0 goals"),
        (NOUNS, "B000000003", "B", "title_nouns.json is damaged.*B000000003.*pcsd prepare"),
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
    monkeypatch.setattr(data, "MAX_FILE_BYTES", 1000)
    with pytest.raises(UserError, match="over the limit"):
        load_shop(served)
