"""Any text as plain ASCII LaTeX, which compiles in every engine without a package."""

import re
import string
import unicodedata

_GREEK = "αβγδεζηθικλμνξπρστυφχψωΓΔΘΛΞΠΣΥΦΨΩ"
_MATH = {"±": "pm", "×": "times", "·": "cdot", "≤": "leq", "≥": "geq", "≠": "neq", "≈": "approx", "∞": "infty"}
_MATH |= {"→": "to", "←": "gets", "ϵ": "epsilon", "ϕ": "phi", "ς": "varsigma", "µ": "mu"}
_LETTERS = {"ß": "ss", "æ": "ae", "Æ": "AE", "œ": "oe", "Œ": "OE", "ø": "o", "Ø": "O", "ł": "l", "Ł": "L", "ı": "i"}
# Combining marks, and LaTeX's command for each.
_ACCENTS = dict(
    zip("\u0300\u0301\u0302\u0303\u0304\u0306\u0307\u0308\u030a\u030b\u030c\u0327", "`'^~=u.\"rHvc", strict=True)
)


def _greek_name(letter: str) -> str:
    name = unicodedata.name(letter).split()[-1].replace("LAMDA", "LAMBDA")
    return name.capitalize() if letter.isupper() else name.lower()


_ESCAPES = {
    **{letter: "\\" + letter for letter in "&%$#_{}"},
    **{letter: f"$\\{_greek_name(letter)}$" for letter in _GREEK},
    **{letter: f"$\\{name}$" for letter, name in _MATH.items()},
    **{letter: f"{{\\{name}}}" for letter, name in _LETTERS.items()},
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    "[": "{[}",  # After the \\ that ends a row, LaTeX would read [ or * as an option of it.
    "*": "{*}",
    "−": "$-$",
    "–": r"\textendash{}",
    "—": r"\textemdash{}",
    "‘": "`",
    "’": "'",
    "“": "``",
    "”": "''",
}


def escape(line: str) -> str:
    escaped = "".join(map(_escape_letter, unicodedata.normalize("NFC", line)))
    return re.sub("-(?=-)", "-{}", escaped)  # Two hyphens, as in a flag, would be set as one dash.


def _escape_letter(letter: str) -> str:
    """A letter that LaTeX has no command for is shown by its number, such as (U+4E2D)."""
    if letter in _ESCAPES or letter.isascii():
        return _ESCAPES.get(letter, letter)
    parts = unicodedata.normalize("NFKD", letter)
    if parts[0] in string.ascii_letters and parts[1:] in _ACCENTS:
        return f"\\{_ACCENTS[parts[1]]}{{{parts[0]}}}"
    return "".join(map(_escape_letter, parts)) if parts.isascii() else f"(U+{ord(letter):04X})"
