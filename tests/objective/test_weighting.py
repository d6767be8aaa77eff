import jax
import jax.numpy as jnp
import numpy as np
import pytest

from pcsd_jax.weighting import PCSDConfig, pcsd_weights


def plain_loop(gap, config):
    def mean(start, size):
        window = gap[start : start + size]
        return np.average(window, weights=config.alpha ** np.arange(len(window)))

    weights = []
    for i in range(len(gap)):
        blend = np.clip((gap[i : i + config.n_max].var() - config.tau_low) / (config.tau_high - config.tau_low), 0, 1)
        level = (1 - blend) * mean(i, config.n_min) + blend * mean(i, config.n_max)
        window = gap[i : i + (config.n_trend or config.n_max)]
        slope = np.polyfit(np.arange(len(window)), window, 1)[0] if len(window) > 1 else 0
        trend = np.clip(1 - config.gamma * max(0, -slope / (np.abs(gap).mean() + 1e-8)), 0, 1)
        weights.append(trend / (1 + np.exp(-config.beta * level)))
    return np.array(weights)


@pytest.mark.parametrize(
    ("gap", "config", "expected"),
    [
        ([0.8, 0.7, 0.6, -0.2, 0.9], PCSDConfig(), [0.9453, 0.9533, 0.9348, 0.5918, 0.9890]),
        (
            [0, 0, 3, 0, 0, -2, 0.5, 0.4, 0.3, -1],
            PCSDConfig(),
            [0.8143, 0.8573, 0.8267, 0.2149, 0.1500, 0.0847, 0.6373, 0.4266, 0.1333, 0.0067],
        ),
        (
            [0.8, 0.2, 0.6, 0.1],
            PCSDConfig(n_min=2, n_max=4, alpha=0.5, tau_low=0.01, tau_high=0.05, gamma=0.6, beta=4),
            [0.6886, 0.7161, 0.2500, 0.5987],
        ),
    ],
)
def test_worked_examples(gap, config, expected):
    weights = jax.jit(pcsd_weights, static_argnums=2)(jnp.array(gap), jnp.ones(len(gap)), config)
    np.testing.assert_allclose(weights, expected, atol=6e-5)


@pytest.mark.parametrize(
    "config",
    [
        PCSDConfig(),
        PCSDConfig(alpha=1.0),
        PCSDConfig(gamma=0.0),
        PCSDConfig(n_min=1, n_max=1, n_trend=8),
        PCSDConfig(n_min=4, n_max=4, n_trend=8),
        PCSDConfig(n_min=3, n_max=40, n_trend=2, gamma=2.0),
    ],
)
def test_matches_a_plain_loop_whatever_the_padding_holds(config):
    rng = np.random.default_rng(0)
    gap = rng.standard_normal((2, 13, 25)) * rng.choice([0.05, 0.5, 4], (2, 13, 1))
    mask = np.arange(25) < np.arange(26).reshape(2, 13, 1)
    padded = np.where(mask, gap, rng.choice([np.nan, np.inf, -1e30], gap.shape))
    weights = np.asarray(jax.jit(jax.vmap(lambda gap, mask: pcsd_weights(gap, mask, config)))(padded, mask))
    assert (weights[~mask] == 0).all()
    for row in np.ndindex(2, 13):
        np.testing.assert_allclose(weights[row][mask[row]], plain_loop(gap[row][mask[row]], config), atol=2e-5)


def test_no_gradient_flows_through_the_weights():
    gradient = jax.jit(jax.grad(lambda gap: pcsd_weights(gap, jnp.array([1, 1, 0])).sum()))
    assert (gradient(jnp.array([0.3, -0.1, jnp.nan])) == 0).all()


def test_convolutions_ask_for_full_precision():
    # No result on a CPU could show that a TPU would round them to bfloat16.
    text = jax.jit(pcsd_weights).lower(jnp.ones(9), jnp.ones(9)).as_text()
    convolutions = [line for line in text.splitlines() if "stablehlo.convolution" in line]
    assert convolutions and all("HIGHEST" in line for line in convolutions)


@pytest.mark.parametrize("fields", [{"n_min": 0}, {"n_min": 9}, {"alpha": 0}, {"tau_low": 0.5}, {"n_trend": 0}])
def test_impossible_settings_are_refused(fields):
    with pytest.raises(ValueError, match="PCSD needs"):
        PCSDConfig(**fields)


def test_shapes_must_agree():
    with pytest.raises(ValueError, match="share a shape"):
        pcsd_weights(jnp.ones((2, 3)), jnp.ones(3))
