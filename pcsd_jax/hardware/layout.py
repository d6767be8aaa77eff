"""Runs one device's work on every device: by `jax.pmap` on replicated state, or `shard_map` on shards."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

from pcsd_jax.hardware.compiling import Program
from pcsd_jax.hardware.cpu import compiler_options

AXIS = "devices"
EACH = "each"  # An argument or result with a leading device axis. Each device sees its own slice.
SAME = P()  # An argument or result that is whole, and the same, on every device.


def sharded_axis(shape: Sequence[int], devices: int) -> int | None:
    """The fsdp rule: a matrix is split along its first axis that divides evenly, and a vector stays whole."""
    if len(shape) != 2:
        return None
    return next((axis for axis, size in enumerate(shape) if size % devices == 0), None)


def placed(tree: Any, sharding: jax.sharding.Sharding) -> Any:
    """The shapes of `tree`, all with one sharding."""
    return jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding), tree)


class Layout:
    """Some devices, and how weights are laid over them: whole on each by default, or split under "fsdp"."""

    def __init__(self, devices: Sequence[Any], parallel: str = "pmap") -> None:
        self.devices = sorted(devices, key=lambda device: device.process_index)
        self.parallel = parallel
        self.platform = self.devices[0].platform
        self.mesh = Mesh(np.array(self.devices), (AXIS,))
        self.each = NamedSharding(self.mesh, P(AXIS))
        self.same = NamedSharding(self.mesh, SAME)

    @property
    def is_sharded(self) -> bool:
        return self.parallel == "fsdp" and len(self.devices) > 1

    def specs(self, tree: Any) -> Any:
        """How each weight is split: by `sharded_axis` under fsdp, and not at all under pmap."""

        def spec(path: Any, leaf: Any) -> P:
            first = int("['layers']" in jax.tree_util.keystr(path))  # the scan needs the layer axis whole
            axis = sharded_axis(leaf.shape[first:], len(self.devices))
            if self.parallel != "fsdp" or axis is None:
                return SAME
            return P(*[None] * (first + axis), AXIS)

        return jax.tree.map_with_path(spec, tree)

    def sharded_shapes(self, tree: Any, dtype: Any = None) -> Any:
        """The shapes of `tree`, each with the sharding that it gets here."""

        def target(leaf: Any, spec: P) -> jax.ShapeDtypeStruct:
            return jax.ShapeDtypeStruct(leaf.shape, dtype or leaf.dtype, sharding=NamedSharding(self.mesh, spec))

        return jax.tree.map(target, tree, self.specs(tree))

    def create(self, build: Callable[..., Any], *args: Any) -> Any:
        """`build(*args)`, computed so that each device only ever holds its own shards."""
        shardings = jax.tree.map(lambda x: x.sharding, self.sharded_shapes(jax.eval_shape(build, *args)))
        return jax.jit(build, out_shardings=shardings)(*args)

    def distribute(self, tree: Any) -> Any:
        """Puts host arrays [devices, ...], which every host holds whole, on their devices."""
        return jax.tree.map(lambda x: jax.make_array_from_callback(x.shape, self.each, x.__getitem__), tree)

    def map(self, work: Callable[..., tuple], inputs: tuple, outputs: tuple, donate: tuple[int, ...] = ()) -> Program:
        """Maps `work` over AXIS. Each of its inputs and outputs is EACH, SAME or a tree of `specs`."""
        if self.parallel == "pmap":
            in_axes, out_axes = (tuple(0 if x is EACH else None for x in side) for side in (inputs, outputs))
            mapped = jax.pmap(
                work, AXIS, in_axes=in_axes, out_axes=out_axes, devices=self.devices, donate_argnums=donate
            )
            return Program(mapped, compiler_options(self.platform))

        def on_each(change: Callable, values: tuple, kinds: tuple) -> tuple:
            pairs = zip(values, kinds, strict=True)
            return tuple(jax.tree.map(change, value) if kind is EACH else value for value, kind in pairs)

        def on_shards(*args: Any) -> tuple:
            return on_each(lambda x: x[None], work(*on_each(lambda x: x[0], args, inputs)), outputs)

        on_shards.__name__ = work.__name__
        in_specs, out_specs = (tuple(P(AXIS) if x is EACH else x for x in side) for side in (inputs, outputs))
        sharded = jax.shard_map(on_shards, mesh=self.mesh, in_specs=in_specs, out_specs=out_specs, check_vma=False)
        return Program(jax.jit(sharded, donate_argnums=donate), compiler_options(self.platform))
