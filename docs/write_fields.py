"""Rewrites the table in configuration.md from the declarations in configs/base.py. `make docs` runs this."""

import re
from pathlib import Path

from pcsd_jax.configs import base

PAGE = Path(__file__).with_name("configuration.md")
HEADER = "| Field | Default | Meaning |\n"


def with_current_table(page: str) -> str:
    config, table = base.get_config(), HEADER + "|---|---|---|\n"
    for field in base.fields():
        default = "" if config[field.name] in (None, "", ()) else config[field.name]
        limit = f" (≤{field.limit:,})" if field.limit else ""
        table += f"| `{field.name}`{'↻' * field.free_on_resume} | {default}{limit} | {field.description} |\n"
    # The table runs to the next blank line, so a merge's conflict markers inside it are replaced too.
    return re.sub(re.escape(HEADER) + r"(.+\n)*", lambda _: table, page)


if __name__ == "__main__":
    PAGE.write_text(with_current_table(PAGE.read_text("utf-8")), "utf-8")
