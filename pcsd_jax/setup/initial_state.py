"""The snapshot that a new run starts from, and its shapes."""

import jax
import jax.numpy as jnp

from pcsd_jax.hardware.layout import placed
from pcsd_jax.learning.step import State, make_optimizer
from pcsd_jax.model.logprobs import Variables
from pcsd_jax.model.weights import TensorFiles, param_shapes, random_adapters
from pcsd_jax.objective.interface import Method
from pcsd_jax.objective.on_host import encode_state
from pcsd_jax.runs.snapshot import Snapshot
from pcsd_jax.setup.plan import Plan


def trained_shapes(plan: Plan) -> Variables:
    """The shapes and shardings of the weights that are trained."""
    if plan.config.model.lora_rank:
        return plan.layout.sharded_shapes(jax.eval_shape(lambda: _adapters(plan)))
    return plan.layout.sharded_shapes({"params": param_shapes(plan.spec)})


def snapshot_shapes(plan: Plan, method: Method) -> Snapshot:
    """A snapshot with shapes and shardings in place of its arrays."""
    trained = trained_shapes(plan)
    optimizer = plan.layout.sharded_shapes(jax.eval_shape(make_optimizer(plan.config, 0).init, trained))
    whole = placed(jax.eval_shape(lambda: _unsharded_parts(plan, method)), plan.layout.same)
    return _first_snapshot(plan, method, State(trained, optimizer, *whole), trained)


def initial_snapshot(plan: Plan, method: Method, tensors: TensorFiles) -> Snapshot:
    layout = plan.layout
    if plan.config.model.lora_rank:
        trained = layout.create(lambda: _adapters(plan))
    else:
        trained = {"params": tensors.load(trained_shapes(plan)["params"])}
    optimizer = layout.create(make_optimizer(plan.config, 0).init, trained)
    whole = jax.jit(lambda: _unsharded_parts(plan, method), out_shardings=layout.same)()
    # The average needs memory of its own, because the step overwrites the trained weights.
    average = layout.create(lambda x: jax.tree.map(jnp.copy, x), trained) if plan.config.teacher == "ema" else None
    return _first_snapshot(plan, method, State(trained, optimizer, *whole), average)


def _first_snapshot(plan: Plan, method: Method, state: State, average: Variables | None) -> Snapshot:
    config = plan.config
    method_state = encode_state(method.initial_state(config), config) if method.initial_state else None
    task_state = "" if config.rollout.task_source else None
    return Snapshot(0, state, average if config.teacher == "ema" else None, method_state, {"update": 0}, task_state)


def _adapters(plan: Plan) -> Variables:
    return {"lora": random_adapters(plan.spec, plan.config.model.lora_rank, jax.random.key(plan.config.seed))}


def _unsharded_parts(plan: Plan, method: Method) -> tuple:
    """The last three fields of a new State."""
    skipped = jnp.zeros((), jnp.int32)
    if method.learned is None:
        return skipped, None, None
    key = jax.random.split(jax.random.key(plan.config.seed))[1]  # The seed's own key makes the adapters.
    params = jax.tree.map(lambda x: jnp.asarray(x, jnp.float32), method.learned.init(key, plan.config))
    return skipped, params, method.learned.optimizer(plan.config).init(params)
