"""Says how each weight is split over the devices, and puts arrays there."""

import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from flax.traverse_util import flatten_dict, unflatten_dict
from jax.experimental import mesh_utils
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P
from jax.tree_util import DictKey

from pcsd_jax.hardware.devices import choices_for

AXIS = "devices"
EACH = "each"  # An argument or result with a leading device axis. Each device sees its own slice.
SAME = P()  # An argument or result that is whole, and the same, on every device.
STACK = "layers"  # The weights under this name are stacked for a scan, along a first axis that is never split.


class Role(NamedTuple):
    """How a weight is split and trained. The axes are one layer's: [outputs, inputs], or a table's [vocab, width]."""

    fsdp_axes: tuple[int, ...] = ()  # Under fsdp it is split along the first of these that the devices divide.
    sampler_axis: int | None = None  # The sampler splits it along this one, over a host's devices.
    lora: bool = False  # whether it gets an adapter
    muon: bool = False  # whether Muon trains it, where the optimiser is Muon; Adam trains the rest

    def fsdp_axis(self, shape: Sequence[int], devices: int) -> int | None:
        return next((axis for axis in self.fsdp_axes if shape[axis] % devices == 0), None)


SMALL = Role()
TABLE = Role(fsdp_axes=(0, 1), sampler_axis=0)
FACTOR = Role(fsdp_axes=(0, 1), muon=True)  # of an adapter: "a" is [rank, inputs], and "b" is [outputs, rank]


def _projection(sampler_axis: int | None = None) -> dict[str, Role]:
    """The sampler splits the adapter's factor that has the split axis."""
    return {
        "weight": Role(fsdp_axes=(0, 1), sampler_axis=sampler_axis, lora=True, muon=True),
        "bias": SMALL,
        "a": FACTOR._replace(sampler_axis=1 if sampler_axis == 1 else None),
        "b": FACTOR._replace(sampler_axis=0 if sampler_axis == 0 else None),
    }


# By the last two names of a weight's path, which are Hugging Face's.
ROLES = {
    **{name: {"weight": TABLE} for name in ("embed_tokens", "lm_head")},
    **{name: _projection() for name in ("q_proj", "k_proj", "v_proj", "o_proj")},
    **{name: _projection() for name in ("in_proj_qkv", "in_proj_z", "out_proj")},
    **{name: _projection(sampler_axis=0) for name in ("gate_proj", "up_proj")},
    "down_proj": _projection(sampler_axis=1),
    **{name: {"weight": SMALL} for name in ("input_layernorm", "post_attention_layernorm", "q_norm", "k_norm", "norm")},
    **{name: {"weight": SMALL} for name in ("in_proj_a", "in_proj_b", "conv1d")},
    "linear_attn": {"A_log": SMALL, "dt_bias": SMALL},
}


def role_of(path: Sequence[str]) -> Role:
    try:
        return ROLES[path[-2]][path[-1]]
    except KeyError:
        raise KeyError(f"The weight {'.'.join(path)} has no role. Add it to ROLES in {__name__}.") from None


def weight_path(keys: jax.tree_util.KeyPath) -> tuple[str, ...]:
    """Returns a leaf's names if it is a weight or an optimiser's moment of one, and otherwise none."""
    names = tuple(key.key for key in keys if isinstance(key, DictKey))
    return names if isinstance(keys[-1], DictKey) else ()


def unstacked(variables: dict, take: Callable[[Any, int], Any] = operator.getitem) -> dict:
    """Gives each layer weights of its own ("layers_0", ...), which are `take(stack, layer)`."""
    parts: dict[tuple, Any] = {}
    for (collection, first, *rest), leaf in flatten_dict(variables).items():
        if first == STACK:
            parts |= {(collection, f"{STACK}_{layer}", *rest): take(leaf, layer) for layer in range(len(leaf))}
        else:
            parts[(collection, first, *rest)] = leaf
    return unflatten_dict(parts)


def placed(tree: Any, sharding: jax.sharding.Sharding) -> Any:
    """Returns the shapes of `tree`, all with one sharding."""
    return jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding), tree)


class Layout:
    """Some devices, and how weights are laid over them: whole on each by default, or split under "fsdp"."""

    def __init__(self, devices: Sequence[Any], parallel: str = "pmap") -> None:
        # On a TPU this order follows the links, as a ring. The sampler needs each host's devices to be neighbours.
        ring = mesh_utils.create_device_mesh((len(devices),), devices)
        self.devices = sorted(ring, key=lambda device: device.process_index)
        self.parallel = parallel
        self.platform = self.devices[0].platform
        self.choices = choices_for(self.devices[0])
        self.mesh = Mesh(np.array(self.devices), (AXIS,))
        self.each = NamedSharding(self.mesh, P(AXIS))
        self.same = NamedSharding(self.mesh, SAME)

    @property
    def is_sharded(self) -> bool:
        return self.parallel == "fsdp" and len(self.devices) > 1

    def specs(self, tree: Any) -> Any:
        """Says how each weight is split: as its role says under fsdp, and not at all under pmap."""

        def spec(keys: jax.tree_util.KeyPath, leaf: Any) -> P:
            path = weight_path(keys)
            first = int(STACK in path)
            axis = role_of(path).fsdp_axis(leaf.shape[first:], len(self.devices)) if path else None
            return SAME if self.parallel != "fsdp" or axis is None else P(*[None] * (first + axis), AXIS)

        return jax.tree.map_with_path(spec, tree)

    def unsplit_advice(self, weights: Any) -> str:
        """Says why, if fsdp must leave much of `weights` whole on every device. Otherwise empty."""
        shapes, count = jax.tree.leaves(self.sharded_shapes(weights)), len(self.devices)
        share = sum(x.size for x in shapes if x.sharding.spec == SAME) / sum(x.size for x in shapes)
        if not self.is_sharded or share < 0.1:
            return ""
        # Padding would split them, but then a checkpoint's shapes would depend on the number of devices.
        return (
            f"fsdp leaves {share:.0%} of the weights whole on every device, because {count} divides neither side of "
            f"their matrices. To split them, use a number of devices that does, such as a power of two."
        )

    def sharded_shapes(self, tree: Any, dtype: Any = None) -> Any:
        """Returns the shapes of `tree`, each with the sharding that it gets here."""

        def target(leaf: Any, spec: P) -> jax.ShapeDtypeStruct:
            return jax.ShapeDtypeStruct(leaf.shape, dtype or leaf.dtype, sharding=NamedSharding(self.mesh, spec))

        return jax.tree.map(target, tree, self.specs(tree))

    def create(self, build: Callable[..., Any], *args: Any) -> Any:
        """Computes `build(*args)` so that each device only ever holds its own shards."""
        shardings = jax.tree.map(lambda x: x.sharding, self.sharded_shapes(jax.eval_shape(build, *args)))
        return jax.jit(build, out_shardings=shardings)(*args)

    def distribute(self, tree: Any) -> Any:
        """Puts host arrays [devices, ...], which every host holds whole, on their devices."""
        return jax.tree.map(lambda x: jax.make_array_from_callback(x.shape, self.each, x.__getitem__), tree)
