"""Decides which runs are seeds of one setting, and gives each setting a name that tells it from the others."""

import collections
import json
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from pcsd_jax.analysis.stored_runs import StoredRun, fingerprint_values
from pcsd_jax.runs.metrics import Choice
from pcsd_jax.settings import differing_keys


class _Identity(NamedTuple):
    """What the seeds of one setting share. A name draws on these parts in order, until it is unique."""

    fields: dict[str, Any]  # of the config
    checkpoint: dict[str, Any]  # the update that is reported, and the one that a branch started from
    contents: dict[str, Any]  # the fingerprints that differ between runs with the same fields
    sweep: dict[str, Any]  # the row's name in its sweep


def named_settings(runs: Sequence[StoredRun], choice: Choice) -> list[tuple[str, list[StoredRun]]]:
    """Each setting's name and its runs, in the order of `runs`."""
    identities = {run: _identity(run, runs, choice) for run in runs}
    groups: dict[str, list[StoredRun]] = collections.defaultdict(list)
    for run, identity in identities.items():
        groups[json.dumps(identity, sort_keys=True)].append(run)
    names = _names({group[0]: identities[group[0]] for group in groups.values()})
    return [(names[group[0]], group) for group in groups.values()]


def shown_update(run: StoredRun, choice: Choice) -> int | str:
    """The update in the run's row, which is "best" where each seed has its own."""
    return "best" if choice == "best" and run.trains else run.update


def _identity(run: StoredRun, runs: Sequence[StoredRun], choice: Choice) -> _Identity:
    checkpoint = {"update": shown_update(run, choice), "start": run.start_update}
    alike = [other for other in runs if other.fields == run.fields]
    contents = {}
    for name in {name for other in alike for name in other.stored["fingerprints"]}:
        # A run from an earlier release lacks the newer fingerprints. It joins the other seeds if those all agree.
        if len(fingerprint_values(alike, name)) > 1:
            contents[name] = run.stored["fingerprints"].get(name, "")[:6] or "unknown"
    return _Identity(run.fields, checkpoint, contents, {"sweep": run.sweep.get("name")})


def _names(identities: Mapping[StoredRun, _Identity]) -> dict[StoredRun, str]:
    """The sweep's name or the method, followed by as much of what differs as tells the settings apart."""
    names = {run: run.sweep.get("name") or run.fields["method"].rpartition(":")[2] for run in identities}
    for part in _Identity._fields:
        facts = {run: getattr(identity, part) for run, identity in identities.items()}
        longer_names = {}
        for run, name in names.items():
            if part == "fields" and not run.sweep:
                # Nobody has named a run outside a sweep, so its name gives every field that varies in the report.
                keys = differing_keys(list(facts.values()))
                if "method" in keys and run.fields["method"] == name:
                    keys.remove("method")
            else:
                keys = differing_keys([facts[other] for other in names if names[other] == name])
            longer_names[run] = " ".join([name, *(f"{key}={facts[run].get(key)}" for key in keys)])
        names = longer_names
    return names
