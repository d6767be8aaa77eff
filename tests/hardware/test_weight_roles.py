import jax
import jax.numpy as jnp
import optax
import pytest
from jax.sharding import PartitionSpec as P

from pcsd_jax.hardware.layout import AXIS, Layout
from pcsd_jax.model.spec import STANDARD_SPECS
from pcsd_jax.model.weights import param_shapes

SHAPES = param_shapes(STANDARD_SPECS["Qwen/Qwen2.5-3B-Instruct"])


@pytest.mark.parametrize("parallel", ["pmap", "fsdp"])
def test_a_weight_without_a_role_is_an_error(parallel):
    with pytest.raises(KeyError, match=r"layers\.router\.weight has no role"):
        Layout(jax.devices(), parallel).specs({"layers": {"router": {"weight": jnp.zeros((2, 4, 4))}}})


def test_an_optimisers_moments_are_split_like_their_weights_and_its_count_is_whole():
    layout = Layout(jax.devices()[:2], "fsdp")
    adam, _ = layout.specs(jax.eval_shape(optax.adam(1.0).init, SHAPES))
    assert adam.mu == layout.specs(SHAPES) and adam.count == P()
    assert adam.mu["layers"]["self_attn"]["q_proj"] == {"weight": P(None, AXIS), "bias": P()}


def test_fsdp_says_why_it_cannot_split_a_model():
    def advice(count, parallel):
        return Layout(jax.devices()[:count], parallel).unsplit_advice(SHAPES)

    assert "100% of the weights whole" in advice(3, "fsdp")
    assert advice(4, "fsdp") == advice(3, "pmap") == ""
