"""Tables of text, in Markdown, LaTeX and CSV. Whatever a name holds, it stays text."""

import csv
import dataclasses
import io
import math
import re
from collections.abc import Iterable, Sequence
from typing import Any

from pcsd_jax.analysis.intervals import Estimate

LATEX = {letter: "\\" + letter for letter in "&%$#_{}"} | {
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    "[": "{[}",  # after a row's end, these two would be read as its options
    "*": "{*}",
    "±": r"$\pm$",
}


@dataclasses.dataclass(frozen=True)
class Table:
    title: str
    caption: str
    header: Sequence[str]
    rows: Sequence[Sequence[str]]

    def markdown(self) -> str:
        cells = [[markdown_text(cell) for cell in row] for row in (self.header, *self.rows)]
        widths = [max(4, *map(len, column)) for column in zip(*cells, strict=True)]
        cells.insert(1, [":" + "-" * (widths[0] - 1), *("-" * (width - 1) + ":" for width in widths[1:])])
        padded = ([row[0].ljust(widths[0]), *map(str.rjust, row[1:], widths[1:])] for row in cells)
        body = "".join(f"| {' | '.join(row)} |\n" for row in padded)
        return f"### {markdown_text(self.title)}\n\n{body}\n{markdown_text(self.caption)}\n"

    def latex(self) -> str:
        head, *body = (" & ".join(map(latex_text, row)) + r" \\" for row in (self.header, *self.rows))
        lines = [
            r"\begin{table}\centering\small",
            rf"\caption{{{latex_text(f'{self.title}. {self.caption}')}}}",
            rf"\begin{{tabular}}{{l{'r' * (len(self.header) - 1)}}}",
            *(r"\hline", head, r"\hline", *body, r"\hline"),
            r"\end{tabular}",
            r"\end{table}",
        ]
        return "\n".join(lines) + "\n"


def cell(estimate: Estimate, scale: float = 100, form: str = "z.1f", seeds: int = 2) -> str:
    """`mean ± half`. One seed's interval means something else, so it looks different: `mean (low to high)`."""
    mean, low, high = estimate
    if math.isnan(mean):  # such as the correlation of a constant
        return "undefined"
    if low is None or high is None:
        return f"{scale * mean:{form}}"
    if seeds == 1:
        return f"{scale * mean:{form}} ({scale * low:{form}} to {scale * high:{form}})"
    return f"{scale * mean:{form}} ± {scale * (high - mean):{form.lstrip('+')}}"


def one_line(text: str) -> str:
    return "".join(letter if letter.isprintable() else " " for letter in text)


def markdown_text(text: str) -> str:
    """An underscore within a word marks nothing, so names like step_mean stay readable."""
    return re.sub(r"[\\`*\[\]<>|&$~#]|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", one_line(text))


def latex_text(text: str) -> str:
    """Two hyphens, as in a flag, would be set as one dash."""
    return re.sub("-(?=-)", "-{}", "".join(LATEX.get(letter, letter) for letter in one_line(text)))


def csv_text(rows: Iterable[Sequence[Any]]) -> str:
    """Text that a spreadsheet would run as a formula gets an apostrophe first."""
    file = io.StringIO()
    for row in rows:
        csv.writer(file).writerow(re.sub(r"^(?=\s*[=+@-])", "'", x) if isinstance(x, str) else x for x in row)
    return file.getvalue()
