"""Starts a run from the weights of another run's checkpoint.

Only the trained weights carry over. The optimiser, the update count and the method's own state begin afresh, and the
teacher and the KL reference are made from `model.path` as in any run.
"""

import dataclasses
import logging
import re

from pcsd_jax.errors import UserError
from pcsd_jax.model.logprobs import Variables
from pcsd_jax.runs.checkpoints import Checkpoints, Snapshot
from pcsd_jax.runs.folder import Workdir
from pcsd_jax.runs.metrics import Start, checkpoint_updates, read_metrics, read_start
from pcsd_jax.training.experiment import Experiment
from pcsd_jax.training.programs import initial_snapshot, trained_shapes

log = logging.getLogger(__name__)


def find_start(experiment: Experiment, workdir: Workdir | None) -> Start | None:
    """The checkpoint that `start_from` names. A branch that has begun keeps its own, though the other run goes on."""
    if not experiment.config.start_from:
        return None
    is_same_branch = workdir and workdir.is_started and workdir.config().start_from == experiment.config.start_from
    if workdir and is_same_branch and (start := read_start(workdir)):
        return start
    source, update = _named_checkpoint(experiment.config.start_from)
    _check_same_model(experiment, source)
    kl = next((row.get("policy/kl") for row in read_metrics(source) if row["update"] == update), None)
    return Start(str(source.path if source.is_remote else source.path.resolve()), update, kl)


def start_weights(experiment: Experiment, start: Start) -> Variables:
    source = Workdir(start.run)
    if start.update not in checkpoint_updates(source):
        raise UserError(
            f"This run starts from update {start.update} of {start.run}, and that checkpoint is gone. Restore it, or "
            "start another branch in a new --workdir."
        )
    log.info("Starting from the weights of %s after update %d.", start.run, start.update)
    return Checkpoints(source).weights(trained_shapes(experiment.plan), start.update)[1]


def first_snapshot(experiment: Experiment, start: Start | None) -> Snapshot:
    """That of a new run, with the other run's weights in it if this is a branch."""
    snapshot = initial_snapshot(experiment.plan, experiment.method, experiment.tensors)
    if start is None:
        return snapshot
    return dataclasses.replace(snapshot, state=snapshot.state._replace(trained=start_weights(experiment, start)))


def _named_checkpoint(name: str) -> tuple[Workdir, int]:
    numbered = re.fullmatch(r"(.+)/checkpoints/([0-9]+)/*", name)
    source = Workdir(numbered[1] if numbered else name)
    if not source.is_started:
        raise UserError(f"start_from is {name!r}, which is no run's folder. Give RUN or RUN/checkpoints/N.")
    updates = checkpoint_updates(source)
    if not updates:
        raise UserError(f"start_from names {source.path}, which has no checkpoint yet. Train it further first.")
    if numbered and int(numbered[2]) not in updates:
        raise UserError(f"start_from names update {numbered[2]}, but {source.path} has the checkpoints {updates}.")
    return source, int(numbered[2]) if numbered else updates[-1]


def _check_same_model(experiment: Experiment, source: Workdir) -> None:
    ours, theirs = experiment.config.model, source.config().model
    source.check_base(experiment.tensors.fingerprint(), ours.path, "--config.model.path")
    for field in ("lora_rank", "lora_alpha") if theirs.lora_rank else ("lora_rank",):
        if ours[field] != theirs[field]:
            raise UserError(
                f"{source.path} was trained with model.{field}={theirs[field]}, so its weights do not suit a run with "
                f"{ours[field]}. Give this run the same value."
            )
