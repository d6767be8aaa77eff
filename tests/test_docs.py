"""The manual agrees with the code."""

import importlib
import re
import runpy

from tiny import ROOT

from pcsd_jax.configs import base


def test_the_table_of_config_fields_is_current():
    page = (ROOT / "docs/configuration.md").read_text("utf-8")
    with_current_table = runpy.run_path(str(ROOT / "docs/write_fields.py"))["with_current_table"]
    assert page == with_current_table(page), "Run `make docs`."
    assert all(field.description in page for field in base.fields())


def prose(page):
    return re.sub(r"```.*?```", "", page.read_text("utf-8"), flags=re.DOTALL)


def anchors(page):
    headings = re.findall(r"^#+ (.+)$", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def test_every_link_leads_to_a_file_and_a_heading():
    broken = []
    for page in [ROOT / "README.md", ROOT / "benchmarks/README.md", *ROOT.glob("docs/*.md")]:
        for link in re.findall(r"\]\((?!https?:)([^)\s]+)\)", prose(page)):
            path, _, anchor = link.partition("#")
            target = page.parent / path if path else page
            if not target.exists() or (anchor and anchor not in anchors(target)):
                broken.append(f"{page.name}: {link}")
    assert broken == []


def test_every_page_that_the_code_names_exists():
    sources = [file for folder in ("pcsd_jax", "envs", "configs") for file in (ROOT / folder).rglob("*.py")]
    named = {page for file in sources for page in re.findall(r"docs/[\w-]+\.md", file.read_text("utf-8"))}
    assert named and [page for page in named if not (ROOT / page).exists()] == []


def test_every_public_name_can_be_imported():
    section = prose(ROOT / "docs/architecture.md").split("## What is public")[1]
    rows = re.findall(r"^\| (`.+`) \| (.+) \|$", section, re.MULTILINE)
    assert rows
    for modules, names in rows:
        for module in re.findall(r"`([\w.]+)`", modules):
            imported = importlib.import_module(f"pcsd_jax.{module}")
            assert [name for name in re.findall(r"`(\w+)[^`]*`", names) if not hasattr(imported, name)] == []
