"""Reads back all that a finished run saved, to compare runs by."""

import json

import jax
import numpy as np
from tiny import reproducible

from pcsd_jax.runs.checkpoints import Checkpoints
from pcsd_jax.runs.folder import Workdir
from pcsd_jax.runs.metrics import read_metrics
from pcsd_jax.training.experiment import load_method
from pcsd_jax.training.plan import make_plan
from pcsd_jax.training.programs import snapshot_shapes


def contents(workdir):
    """The last checkpoint's trees by name, with the method's "host state" and the run's "metrics"."""
    folder = Workdir(workdir)
    config = folder.config()
    shapes = snapshot_shapes(make_plan(config, jax.devices()[:1]), load_method(config))
    checkpoint = Checkpoints(folder).read(shapes.trees(), list(shapes.records()))
    state = json.loads(checkpoint.records.get("method_state", {}).get("json", "null"))
    metrics = [reproducible(row) for row in read_metrics(folder)]
    return jax.device_get(checkpoint.trees) | {"host state": state, "metrics": metrics}


def assert_identical(first, second):
    jax.tree.map(np.testing.assert_array_equal, first, second)
