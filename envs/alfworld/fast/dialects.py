"""Recognises the domains and grammars that game.py implements, by hashes that ignore their layout."""

import dataclasses
import functools
import hashlib
import re

from pcsd_jax.envs.alfworld.fast.pddl import Refused, tokenize


@dataclasses.dataclass(frozen=True)
class Dialect:
    """All that differs between the known domains and grammars."""

    cleaners: tuple[str, ...]  # the types of receptacle that clean
    old_wording: bool  # "put X in/on Y", and arriving at "loc 7"
    help: str | None  # what `help` prints, if it is a command


# hash → the types of receptacle that clean, and whether `help` is an action
_DOMAINS = {
    "0c42dbe9f67ce247": (("sinktype", "sinkbasintype"), False),  # old downloads
    "e733dcfa5154f9d5": (("sinktype", "sinkbasintype"), True),  # current downloads
    "915e118f4f32b4d8": (("sinkbasintype",), True),  # alfworld 0.4.2's own
}
# hash, with the task left out → whether it has the old wording
_GRAMMARS = {"6292e55ccc81687f": True, "7ff97540646e04da": False, "4e131b7753366011": False}

# A task with any of the excluded characters would be markup to the official engine.
_TASK = re.compile(r'"(Your task is to: [^;|"<>\[\]#{}\\\x00-\x1f]*)"')
_HELP = re.compile(r'(Available commands:[^"]*)"')


def recognise(domain: str, grammar: str) -> tuple[Dialect, str]:
    """The dialect, and the sentence that sets the task, which each game writes into its grammar."""
    task = _TASK.search(grammar)
    if task is None:
        raise Refused("its grammar has no task in plain text")
    return _dialect(domain, grammar[: task.start(1)] + grammar[task.end(1) :]), task[1]


@functools.lru_cache(maxsize=8)
def _dialect(domain: str, grammar: str) -> Dialect:
    domain_hash = _fingerprint(tokenize(domain))
    if domain_hash not in _DOMAINS:
        raise Refused(f"its PDDL domain is not a known one (fingerprint {domain_hash})")
    # Space counts inside a string and nowhere else.
    grammar_hash = _fingerprint(re.findall(r'"""|"[^"]*"|\w+|\S', grammar))
    if grammar_hash not in _GRAMMARS:
        raise Refused(f"its grammar is not a known one (fingerprint {grammar_hash})")
    cleaners, has_help = _DOMAINS[domain_hash]
    if not has_help:
        return Dialect(cleaners, _GRAMMARS[grammar_hash], help=None)
    help_text = _HELP.search(grammar)
    if help_text is None:
        raise Refused("its domain has a help action and its grammar has none")
    return Dialect(cleaners, _GRAMMARS[grammar_hash], help=help_text[1].replace("\\n", "\n"))


def _fingerprint(tokens: list[str]) -> str:
    return hashlib.sha256(" ".join(tokens).encode(errors="surrogatepass")).hexdigest()[:16]
