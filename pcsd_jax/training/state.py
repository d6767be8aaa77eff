"""The state that a new run starts from: the model's own weights, or those of the checkpoint that `start_from` names.

A branch takes only the trained weights. Its optimiser, its update count and its method's state begin afresh.
"""

import dataclasses
import logging
import re

import jax
import jax.numpy as jnp
from ml_collections import ConfigDict

from pcsd_jax.errors import UserError
from pcsd_jax.hardware.layout import placed
from pcsd_jax.learning.step import State, make_optimizer
from pcsd_jax.model.logprobs import Variables
from pcsd_jax.model.weights import TensorFiles, param_shapes, random_adapters
from pcsd_jax.objective.methods import Method
from pcsd_jax.runs.checkpoints import Checkpoints, Snapshot
from pcsd_jax.runs.folder import Workdir
from pcsd_jax.runs.identity import check_base
from pcsd_jax.runs.metrics import Start, best_checkpoint, checkpoint_updates, read_metrics, read_start
from pcsd_jax.training.plan import Plan
from pcsd_jax.user_code import encode_state

WARM_START = "warm_start/checkpoints/1"

log = logging.getLogger(__name__)


def find_start(config: ConfigDict, tensors: TensorFiles, workdir: Workdir | None) -> Start | None:
    """Finds the checkpoint that `start_from` names. A branch that has begun keeps its own, though the other goes on."""
    if not config.start_from:
        return None
    is_same_branch = workdir and workdir.is_started and workdir.config().start_from == config.start_from
    if workdir and is_same_branch and (start := read_start(workdir)):
        return start
    source, update = _named_checkpoint(config.start_from)
    theirs = source.config()
    check_base(source, tensors.fingerprint(), config.model.path, "--config.model.path")
    for field in ("lora_rank", "lora_alpha") if theirs.model.lora_rank else ("lora_rank",):
        if config.model[field] != theirs.model[field]:
            raise UserError(
                f"{source.path} was trained with model.{field}={theirs.model[field]}, so its weights do not suit a run "
                f"with {config.model[field]}. Give this run the same value."
            )
    run = str(source.path if source.is_remote else source.path.resolve())
    if theirs.sft.data:  # A warm start is the model that RL begins with, and so it is the reference and the teacher.
        return Start(run, update, 0.0, f"{run}/checkpoints/{update}")
    kl = next((row.get("policy/kl") for row in read_metrics(source) if row["update"] == update), None)
    has_warm_start = (earlier := read_start(source)) and earlier.warm_start
    return Start(run, update, kl, f"{run}/{WARM_START}" if has_warm_start else "")


def keep_warm_start(plan: Plan, start: Start | None, workdir: Workdir) -> Start | None:
    """Copies a warm start into the run's folder, since every resume reads it and the other run may change or go."""
    if not start or not start.warm_start:
        return start
    checkpoints = Checkpoints(Workdir(workdir.path / "warm_start"))
    if not checkpoints.updates:
        checkpoints.save(1, {"weights": _checkpoint_weights(plan, start.warm_start)}, {})
        checkpoints.wait()
    return dataclasses.replace(start, warm_start=f"{workdir.path}/{WARM_START}")


def start_weights(plan: Plan, start: Start) -> Variables:
    log.info("Starting from the weights of %s after update %d.", start.run, start.update)
    return _checkpoint_weights(plan, f"{start.run}/checkpoints/{start.update}")


def load_frozen(plan: Plan, tensors: TensorFiles, start: Start | None = None) -> Variables:
    """Loads the KL reference in the compute dtype. It is also the frozen teacher, and LoRA's base."""
    warm = _checkpoint_weights(plan, start.warm_start) if start and start.warm_start else {}
    if "params" in warm:
        return jax.tree.map(lambda x: x.astype(plan.compute.dtype), warm)
    return {"params": tensors.load(plan.frozen_shapes()["params"])} | warm


def initial_snapshot(plan: Plan, method: Method, tensors: TensorFiles, start: Start | None = None) -> Snapshot:
    def original() -> Variables:
        if plan.config.model.lora_rank:
            return plan.layout.create(lambda: _adapters(plan))
        return {"params": tensors.load(trained_shapes(plan)["params"])}

    trained = start_weights(plan, start) if start else original()
    optimizer = plan.layout.create(make_optimizer(plan.config, 0).init, trained)
    whole = jax.jit(lambda: _unsharded_parts(plan, method), out_shardings=plan.layout.same)()
    average = None
    if plan.config.teacher == "ema":  # It starts as the reference, in memory of its own.
        average = _checkpoint_weights(plan, start.warm_start) if start and start.warm_start else original()
    return _first_snapshot(plan, method, State(trained, optimizer, *whole), average)


def trained_shapes(plan: Plan) -> Variables:
    """Returns the shapes and shardings of the weights that are trained."""
    if plan.config.model.lora_rank:
        return plan.layout.sharded_shapes(jax.eval_shape(lambda: _adapters(plan)))
    return plan.layout.sharded_shapes({"params": param_shapes(plan.spec)})


def snapshot_shapes(plan: Plan, method: Method) -> Snapshot:
    """Returns a snapshot with shapes and shardings in place of its arrays."""
    trained = trained_shapes(plan)
    optimizer = plan.layout.sharded_shapes(jax.eval_shape(make_optimizer(plan.config, 0).init, trained))
    whole = placed(jax.eval_shape(lambda: _unsharded_parts(plan, method)), plan.layout.same)
    average = trained if plan.config.teacher == "ema" else None
    return _first_snapshot(plan, method, State(trained, optimizer, *whole), average)


def _first_snapshot(plan: Plan, method: Method, state: State, average: Variables | None) -> Snapshot:
    config = plan.config
    method_state = encode_state(method.initial_state(config), config.method) if method.initial_state else None
    return Snapshot(0, state, average, method_state, {"update": 0}, "" if config.rollout.task_source else None)


def _adapters(plan: Plan) -> Variables:
    return {"lora": random_adapters(plan.spec, plan.config.model.lora_rank, jax.random.key(plan.config.seed))}


def _unsharded_parts(plan: Plan, method: Method) -> tuple:
    """Returns a new State's count of skipped steps, and the method's own parameters with their optimiser state."""
    skipped = jnp.zeros((), jnp.int32)
    if method.learned is None:
        return skipped, None, None
    key = jax.random.split(jax.random.key(plan.config.seed))[1]  # The seed's own key makes the adapters.
    params = jax.tree.map(lambda x: jnp.asarray(x, jnp.float32), method.learned.init(key, plan.config))
    return skipped, params, method.learned.optimizer(plan.config).init(params)


def _checkpoint_weights(plan: Plan, name: str) -> Variables:
    folder, _, update = name.rpartition("/checkpoints/")
    return Checkpoints(Workdir(folder)).weights(trained_shapes(plan), int(update))[1]


def _named_checkpoint(name: str) -> tuple[Workdir, int]:
    match = re.fullmatch(r"(.+)/checkpoints/([0-9]+|best)/*", name)
    source = Workdir(match[1] if match else name)
    if not source.is_started:
        raise UserError(f"This run starts from {name!r}, which is no run's folder. Give RUN or RUN/checkpoints/N.")
    updates = checkpoint_updates(source)
    update = (best_checkpoint(source) if match[2] == "best" else int(match[2])) if match else max(updates, default=0)
    if update not in updates:
        raise UserError(f"This run starts from {name}, but {source.path} has the checkpoints {updates}.")
    return source, update
