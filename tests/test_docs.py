"""The manual agrees with the code."""

import runpy

from tiny import ROOT

from pcsd_jax.configs import base


def test_the_table_of_config_fields_is_current():
    page = (ROOT / "docs/configuration.md").read_text("utf-8")
    with_current_table = runpy.run_path(str(ROOT / "docs/write_fields.py"))["with_current_table"]
    assert page == with_current_table(page), "Run `make docs`."
    assert all(field.description in page for field in base.fields())
