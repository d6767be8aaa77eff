"""Tables of text, in Markdown, LaTeX and CSV. Whatever a name holds, it stays text."""

import csv
import dataclasses
import io
import math
import re
from collections.abc import Iterable, Sequence
from typing import Any

from pcsd_jax.analysis import latex
from pcsd_jax.analysis.intervals import Estimate

MARKDOWN_MARK = re.compile(
    r"""
    [\\`*\[\]<>|&$~\#]
    | (?<![^\W_])_  # An underscore that no letter or digit comes before,
    | _(?![^\W_])   # or after. One inside a word is not a mark, so a name like step_mean stays as it is.
    """,
    re.VERBOSE,
)


@dataclasses.dataclass(frozen=True)
class Table:
    title: str
    caption: str
    header: Sequence[str]
    rows: Sequence[Sequence[str]]

    def markdown(self) -> str:
        cells = [[markdown_text(cell) for cell in row] for row in (self.header, *self.rows)]
        widths = [max(4, *map(len, column)) for column in zip(*cells, strict=True)]
        # The first column is aligned to the left, and the numbers to the right.
        rule = [":".ljust(widths[0], "-"), *(":".rjust(width, "-") for width in widths[1:])]
        body = ""
        for name, *numbers in (cells[0], rule, *cells[1:]):
            padded = [name.ljust(widths[0]), *map(str.rjust, numbers, widths[1:])]
            body += f"| {' | '.join(padded)} |\n"
        return f"### {markdown_text(self.title)}\n\n{body}\n{markdown_text(self.caption)}\n"

    def latex(self) -> str:
        head, *body = (" & ".join(map(latex_text, row)) + r" \\" for row in (self.header, *self.rows))
        lines = [
            r"\begin{table}\centering\small",
            rf"\caption{{{latex_text(f'{self.title}. {self.caption}')}}}",
            rf"\begin{{tabular}}{{l{'r' * (len(self.header) - 1)}}}",
            r"\hline",
            head,
            r"\hline",
            *body,
            r"\hline",
            r"\end{tabular}",
            r"\end{table}",
        ]
        return "\n".join(lines) + "\n"


def cell(estimate: Estimate, scale: float = 100, form: str = "z.1f", seeds: int = 2, unit: str = "") -> str:
    """`mean ± spread` over seeds. One seed's interval is over its tasks, and is written `mean (low to high)`."""
    mean, low, high = estimate
    if math.isnan(mean):  # A constant has no correlation, for example.
        return "undefined"
    if low is None or high is None:
        return f"{scale * mean:{form}}{unit}"
    if seeds == 1:
        return f"{scale * mean:{form}}{unit} ({scale * low:{form}} to {scale * high:{form}})"
    return f"{scale * mean:{form}}{unit} ± {scale * (high - mean):{form.lstrip('+')}}"


def one_line(text: str) -> str:
    return "".join(letter if letter.isprintable() else " " for letter in text)


def markdown_text(text: str) -> str:
    return MARKDOWN_MARK.sub(lambda mark: "\\" + mark[0], one_line(text))


def latex_text(text: str) -> str:
    return latex.escape(one_line(text))


def csv_text(rows: Iterable[Sequence[Any]]) -> str:
    file = io.StringIO()
    csv.writer(file).writerows([_not_a_formula(value) for value in row] for row in rows)
    return file.getvalue()


def _not_a_formula(value: Any) -> Any:
    """Text that a spreadsheet would run as a formula gets an apostrophe first."""
    if isinstance(value, str) and value.lstrip().startswith(("=", "+", "@", "-")):
        return "'" + value
    return value
