"""Trains on the corridor game in this process."""

import collections
from unittest.mock import patch

import jax
from tiny import tiny_config

from pcsd_jax.hardware.compiling import Program
from pcsd_jax.training import loop

UPDATES = 8
COMPILED = collections.defaultdict(dict)  # A function's name → its compiled forms.


def train(model, workdir, **overrides):
    """No caller changes a setting that is compiled in, so all share their programs and trace them once."""
    create = Program.__init__

    def create_shared(program, function, options=None):
        create(program, function, options)
        program._compiled = COMPILED[function.__name__]

    with patch.object(Program, "__init__", create_shared):
        config = tiny_config(model, **{"train__updates": UPDATES} | overrides)
        return loop.train(config, str(workdir), jax.devices()[:1])
