"""One method with generation, host state and learned parameters: the two experimental examples together."""

import dataclasses
import os
import signal
from pathlib import Path

import optax

from pcsd_jax.user_code import import_object

EXAMPLES = Path(__file__).resolve().parents[1] / "docs/examples"
gate = import_object(f"{EXAMPLES}/learned_gate.py:method")
skills = import_object(f"{EXAMPLES}/evolving_skills.py:method")


def credit(groups, update):
    if os.environ.get("KILL_IN_UPDATE") == str(update.number):
        os.kill(os.getpid(), signal.SIGKILL)
    return dataclasses.replace(skills.credit(groups, update), values=gate.credit(groups, update).values)


method = dataclasses.replace(
    gate,
    views=skills.views,
    credit=credit,
    initial_state=skills.initial_state,
    # Adam would hide a gradient of the wrong scale. Momentum gives the optimiser a state to save.
    learned=dataclasses.replace(gate.learned, optimizer=lambda config: optax.sgd(0.1, momentum=0.9)),
)
