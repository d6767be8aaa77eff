"""Means with their 95% intervals, and tables of them in Markdown, LaTeX and CSV, in which a name always stays text."""

import dataclasses
import math
import re
import unicodedata
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike
from scipy import stats

from pcsd_jax.files import printable

# An underscore inside a word is no mark, so a name like step_mean stays as it is.
MARKDOWN_MARK = re.compile(r"[\\`*\[\]<>|&$~#]|(?<![^\W_])_|_(?![^\W_])")
_LATEX_NAMES = {"\\": "backslash", "~": "asciitilde", "^": "asciicircum", "<": "less", ">": "greater", "|": "bar"}


class Estimate(NamedTuple):
    mean: float
    low: float | None = None
    high: float | None = None


def mean_interval(samples: ArrayLike) -> Estimate:
    """The mean of independent samples, with Student's t interval. One sample has none."""
    count = np.size(samples)
    return mean_and_sd(samples, times=stats.t.ppf(0.975, count - 1) / np.sqrt(count or 1))


def mean_and_sd(samples: ArrayLike, times: float = 1) -> Estimate:
    """The mean, and `times` sample standard deviations (with n − 1) to either side of it. One sample has none."""
    samples = np.asarray(samples, float)
    mean = float(samples.mean()) if len(samples) else math.nan
    if len(samples) < 2:
        return Estimate(mean)
    deviation = float(times * samples.std(ddof=1))
    return Estimate(mean, mean - deviation, mean + deviation)


SPREADS = {"interval": mean_interval, "sd": mean_and_sd}  # by the value of a report's --spread


def as_json(value: Any) -> Any:
    """Turns the named tuples in nested dictionaries into dictionaries, and numbers that are not finite into null."""
    if hasattr(value, "_asdict"):
        value = value._asdict()
    if isinstance(value, Mapping):
        return {name: as_json(inner) for name, inner in value.items()}
    return None if isinstance(value, float) and not math.isfinite(value) else value


def cell(estimate: Estimate, scale: float = 1, form: str = "z.3f", seeds: int = 2, unit: str = "") -> str:
    """`mean ± spread` over seeds. One seed's interval is over its tasks, and is written `mean (low to high)`."""
    mean, low, high = estimate
    if math.isnan(mean):  # A constant has no correlation, for example.
        return "undefined"
    if low is None or high is None:
        return f"{scale * mean:{form}}{unit}"
    if seeds == 1:
        return f"{scale * mean:{form}}{unit} ({scale * low:{form}} to {scale * high:{form}})"
    return f"{scale * mean:{form}}{unit} ± {scale * (high - mean):{form.lstrip('+')}}"


@dataclasses.dataclass(frozen=True)
class Table:
    title: str
    caption: str
    header: Sequence[str]
    rows: Sequence[Sequence[str]]

    def markdown(self) -> str:
        frame = pd.DataFrame(self.rows, columns=list(map(markdown_text, self.header))).map(markdown_text)
        align = ["left", *["right"] * (len(self.header) - 1)]
        body = frame.to_markdown(index=False, disable_numparse=True, colalign=align)
        return f"### {markdown_text(self.title)}\n\n{body}\n\n{markdown_text(self.caption)}\n"

    def latex(self) -> str:
        style = pd.DataFrame(self.rows, columns=list(map(latex_text, self.header))).map(latex_text).style.hide()
        # Unlike pandas' own rules, \hline needs no package.
        style.set_table_styles([{"selector": f"{x}rule", "props": ":hline;"} for x in ("top", "mid", "bottom")])
        caption = latex_text(f"{self.title}. {self.caption}")
        return style.to_latex(
            column_format="l".ljust(len(self.header), "r"), caption=caption, position_float="centering"
        )


def csv_text(lines: Sequence[Mapping[str, Any]]) -> str:
    """Text that a spreadsheet would run as a formula gets an apostrophe first."""

    def as_text(value: Any) -> Any:
        return re.sub(r"^(?=\s*[-=+@])", "'", printable(value)) if isinstance(value, str) else value

    rows = [{name: as_text(value) for name, value in line.items()} for line in lines]
    return pd.DataFrame(rows, dtype=object).to_csv(index=False)


def markdown_text(text: str) -> str:
    return MARKDOWN_MARK.sub(r"\\\g<0>", printable(text))


def latex_text(text: str) -> str:
    """pandas' own escaping misses what pdfLaTeX cannot set, such as the λ in a setting's name."""

    def escape(letter: str) -> str:
        if letter in "&%$#_{}":
            return "\\" + letter
        if letter in _LATEX_NAMES:
            return f"\\text{_LATEX_NAMES[letter]}{{}}"
        if letter in "[*":  # After the \\ that ends a row, LaTeX would read these as its options.
            return f"{{{letter}}}"
        if letter in "αβγδεζηθικλμνξπρστυφχψωΓΔΘΛΞΠΣΥΦΨΩ":
            name = unicodedata.name(letter).split()[-1].replace("LAMDA", "LAMBDA")
            return f"$\\{name.capitalize() if letter.isupper() else name.lower()}$"
        return letter if letter <= "ÿ" else f"(U+{ord(letter):04X})"

    escaped = "".join(map(escape, unicodedata.normalize("NFC", printable(text))))
    return re.sub("-(?=-)", "-{}", escaped)  # Two hyphens, as in a flag, would be set as one dash.
