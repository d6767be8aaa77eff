import html
import json
import os
import re
import shutil
import subprocess

import pytest
from viewer_run import TOKENS, write_run

from pcsd_jax.analysis.viewer import episode_page, records_page
from pcsd_jax.runs.episode_log import read_records
from pcsd_jax.runs.folder import Workdir

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
pytestmark = [pytest.mark.slow, pytest.mark.skipif(not CHROMIUM, reason="Chromium is not on the PATH")]

FLAGS = (
    "--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking "
    "--disable-component-update --disable-sync --dump-dom"
)
PROBE = """<script>
const all = (selector) => [...document.querySelectorAll(selector)];
const seen = { text: all(".response")[0].innerText, title: document.title };
seen.added = all("img, think, main script").length;
seen.headings = all("thead th").map((x) => x.innerText);
seen.header = all("header")[0].innerText;
seen.folded = all("details").map((x) => x.textContent);
const token = all(".token")[3];
seen.colours = all("#modes input").map((button) => (button.click(), token.style.backgroundColor));
all("#modes input")[0]?.click();
token.dispatchEvent(new MouseEvent("mouseover", { bubbles: true }));
seen.tip = Object.fromEntries(all("#tip tr").map((row) => [...row.children].map((x) => x.innerText)));
Object.assign(all("select")[0], { selectedIndex: 1 }).dispatchEvent(new Event("change"));
seen.second = all(".response").map((x) => x.innerText);
document.body.replaceChildren(JSON.stringify(seen));
</script></body>"""


def rendered(folder, page):
    file = folder / "page.html"
    file.write_text(page)
    as_root = ["--no-sandbox"] * (hasattr(os, "geteuid") and os.geteuid() == 0)
    command = [CHROMIUM, *FLAGS.split(), *as_root, f"--user-data-dir={folder / 'profile'}", file.as_uri()]
    return subprocess.run(command, capture_output=True, text=True, check=True, timeout=120).stdout


def browse(folder, method, **first_turn):
    dom = rendered(folder, episode_page(write_run(folder / "run", method, **first_turn)).replace("</body>", PROBE))
    seen = json.loads(html.unescape(re.search("<body>(.*)</body>", dom, re.DOTALL)[1]))
    assert (seen["text"], seen["title"], seen["added"]) == ("".join(TOKENS), f"run: {method}, update 3", 0)
    assert seen["headings"][1:] == ["Episode 1: won, reward 10", "Episode 2: won, reward 10"]
    assert seen["second"] == ["a"]
    return seen


def test_markup_shows_as_text_and_the_controls_work(tmp_path):
    seen = browse(tmp_path, "pcsd", weight=[0.592] * 5, contexts={"teacher": {"in_message": "".join(TOKENS)}})
    assert seen["folded"][1] == "teacher view, in_message" + "".join(TOKENS)
    blue, orange = "rgba(50, 140, 235", "rgba(240, 135, 40"  # PCSD carries this token along; SDAR drops it
    assert [colour.rpartition(",")[0] for colour in seen["colours"]] == [blue, orange, orange]
    expected = {"gap": "-0.200", "PCSD weight": "0.592", "SDAR weight (not used)": "0.269", "blend": "0.561"}
    assert expected.items() < seen["tip"].items() and "No teacher" not in seen["header"]


def test_a_run_without_a_teacher_says_so(tmp_path):
    seen = browse(tmp_path, "grpo")
    assert "No teacher" in seen["header"] and "Colour by" not in seen["header"] and seen["tip"] == {}


def test_failed_and_unscored_episodes_and_turn_rewards_are_shown(tmp_path):
    played = read_records(Workdir(write_run(tmp_path / "run", reward=0.25)), 3)[0]
    changes = [{"won": None, "score": 61.25}, {"unscored": True}, {"failure": "<b>It raised.", "turns": []}]
    text = re.sub(
        "<script.*?</script>|<[^>]*>",
        "",
        rendered(tmp_path, records_page([played | x for x in changes], "")),
        flags=re.DOTALL,
    )
    for part in ("1: score 61.25, reward 10", "2: unscored", "3: failed<b>It raised.", "turn reward 0.25"):
        assert part in html.unescape(text)
