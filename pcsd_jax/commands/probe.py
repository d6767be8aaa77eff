"""Says whether a config's teacher is worth a run. It trains nothing, and writes no run folder.

It plays training tasks as the student, as the teacher, and as the teacher with another task's context. It then shows
the teacher's gap on the student's episodes, and the gradient of each term of the loss.
"""

import argparse
import json

from pcsd_jax.commands.flags import add_config_flags, config_from, positive


def add_flags(parser: argparse.ArgumentParser) -> None:
    add_config_flags(parser)
    parser.add_argument(
        "--tasks",
        type=positive,
        metavar="N",
        help="tasks to play a group of episodes on (default: an update's, and at least 16 tasks and 128 episodes)",
    )
    parser.add_argument("--json", action="store_true", help="end with the figures as one line of JSON")


def run(flags: argparse.Namespace) -> None:
    config = config_from(flags)

    from pcsd_jax.analysis.probe.measure import probe
    from pcsd_jax.analysis.probe.verdict import format_findings, verdict
    from pcsd_jax.hardware.devices import running_jax

    with running_jax():
        found = probe(config, flags.tasks)
    print(f"\n{format_findings(found)}")
    if flags.json:
        print(json.dumps(found.as_json() | {"verdict": " ".join(verdict(found))}))
