"""The sampler against a full forward pass, with whole logits and a plain draw."""

import dataclasses
import functools
import threading

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import special, stats
from tiny import noisy_params, plain_forward, sample, tiny_spec

from pcsd_jax.hardware.compiling import COMPILE_CLOCK, compile_all
from pcsd_jax.hardware.layout import AXIS, Layout
from pcsd_jax.model.layers import Compute
from pcsd_jax.model.logprobs import LanguageModel
from pcsd_jax.model.weights import random_adapters
from pcsd_jax.sampling.draw import draw
from pcsd_jax.sampling.reshard import layer_by_layer, reshard
from pcsd_jax.sampling.sampler import Request, Sampler, SamplerShape, sampler_bytes

# Neither the vocabulary nor the MLP divides by three devices, and each of them gets some of the known ids.
SPEC = dataclasses.replace(tiny_spec("qwen2", tied=False), vocab=700, mlp_width=50)
KNOWN, END_IDS = 690, tuple(range(0, 690, 25))
MODEL = LanguageModel(SPEC, Compute(lora_rank=2), KNOWN)
RNG = np.random.default_rng(0)
ADAPTER_SHAPES = jax.eval_shape(lambda: random_adapters(SPEC, 2, jax.random.key(0)))
VARIABLES = {
    "params": noisy_params(SPEC),
    "lora": jax.tree.map(lambda x: 0.2 * RNG.standard_normal(x.shape, np.float32), ADAPTER_SHAPES),
}
LONG = RNG.integers(KNOWN, size=300, dtype=np.int32)
# They share beginnings of many lengths. One crosses into the cache's second block while it is decoded.
PROMPTS = [LONG[:1], LONG[::-1][:20], LONG[:250], LONG, np.concatenate([LONG[:100], LONG[:57]])]
REQUESTS = [Request(tag, PROMPTS[tag // 3], (7, tag), 3 + 5 * tag % 18) for tag in range(15)]


@functools.cache
def sampler(devices):
    layout = Layout(jax.devices()[:devices], "fsdp")
    shape = SamplerShape(4, 340, 20, sync_tokens=8) if devices == 1 else SamplerShape(2, 340, 20, sync_tokens=3)
    ours = Sampler(MODEL, END_IDS, shape, layout, layout)
    compile_all(ours.calls(layout.sharded_shapes(VARIABLES)))
    return ours


@functools.partial(jax.jit, static_argnums=0)
def full_logits(model, variables, ids):
    hidden, head, _ = plain_forward(model, variables, ids[None])
    return hidden[0].astype(jnp.float32) @ head[:KNOWN].T.astype(jnp.float32)


@jax.jit
def gumbel_noise(key):
    """[position, 256 for the tokens of a block and 3 for the blocks]. Seeds of stored runs rely on these numbers."""
    key = jax.random.wrap_key_data(key, impl="threefry2x32")
    return jax.vmap(lambda at: jax.random.gumbel(jax.random.fold_in(key, at), (256 + 3,), mode="high"))(jnp.arange(360))


def expected_logp(request, response, temperature, model=MODEL, variables=VARIABLES):
    ids = np.concatenate([request.prompt, response.ids])
    logits = np.asarray(full_logits(model, variables, np.pad(ids, (0, 360 - len(ids)))), np.float64)
    return special.log_softmax(logits[len(request.prompt) - 1 : len(ids) - 1] / (temperature or 1), axis=1)


def check(request, response, temperature):
    logp, steps = expected_logp(request, response, temperature), np.arange(len(response.ids))
    tokens = logp.argmax(axis=1)
    if temperature:
        key = np.random.SeedSequence(request.seed).generate_state(2)
        noise = np.asarray(gumbel_noise(key))[len(request.prompt) - 1 + steps]
        blocks = np.pad(logp, ((0, 0), (0, 768 - KNOWN)), constant_values=-np.inf).reshape(-1, 3, 256)
        block = np.argmax(special.logsumexp(blocks, axis=2) + noise[:, 256:], axis=1)
        tokens = block * 256 + np.argmax(blocks[steps, block] + noise[:, :256], axis=1)
    assert response.ids.tolist() == tokens.tolist()
    np.testing.assert_allclose(response.logp, logp[steps, tokens], atol=5e-5)
    np.testing.assert_allclose(response.entropy, -np.sum(np.exp(logp) * logp, axis=1), atol=5e-5)
    assert not set(END_IDS) & set(response.ids[:-1])
    assert response.ids[-1] in END_IDS or len(response.ids) == request.max_tokens


@pytest.mark.parametrize("devices", [1, 3])
def test_calls_lists_every_program_that_a_stream_runs(devices):
    """It comes first, because a later test would find the programs that the earlier ones had compiled."""
    ours = sampler(devices)
    compiling_seconds = COMPILE_CLOCK.seconds
    sample(ours, VARIABLES, REQUESTS, 1.0)
    assert COMPILE_CLOCK.seconds == compiling_seconds


@pytest.mark.parametrize("devices", [1, 3])
@pytest.mark.parametrize(("temperature", "order"), [(0.0, 1), (0.6, 1), (1.0, -1)])
def test_tokens_logp_and_entropy_match_the_full_forward_pass(devices, temperature, order):
    responses, statistics = sample(sampler(devices), VARIABLES, REQUESTS[::order], temperature)
    for request, response in zip(REQUESTS, responses, strict=True):
        check(request, response, temperature)
    assert statistics.generated_tokens == sum(len(response.ids) for response in responses)
    assert statistics.prefill_tokens < statistics.prompt_tokens / 2
    assert statistics.prefill_seconds > 0 and statistics.decode_seconds > 0


@pytest.mark.parametrize("devices", [1, 3])
def test_a_chat_continues_from_the_cache_also_after_a_stop_rule_cut_its_reply(devices):
    def stop(ids):
        return 2 if len(ids) >= 4 else None

    prompts, new_tokens = [LONG[:200], LONG[:200], LONG[50:90]], 0
    with sampler(devices).open(VARIABLES, 1.0) as stream:
        for turn in range(4):
            requests = [Request(i, x, (i, turn), 12, stop if turn == 1 else None) for i, x in enumerate(prompts)]
            responses = []
            for request in requests:
                stream.submit(request)
            while len(responses) < len(requests):
                stream.launch()
                responses += stream.collect()
            for response in responses:
                request = requests[response.tag]
                if request.stop and response.ids[-1] not in END_IDS:
                    assert len(response.ids) == 2
                    request = dataclasses.replace(request, max_tokens=2)
                check(request, response, 1.0)
                prompts[response.tag] = np.concatenate([request.prompt, response.ids, LONG[turn : turn + 15]])
            new_tokens += 3 * 15 * (turn > 0)
    assert stream.statistics.prefill_tokens <= 199 + 39 + new_tokens


def test_the_host_goes_on_while_a_program_holds_the_thread_that_launched_it(monkeypatch):
    """A GPU's programs do that. Here each one is held until the host has come back from `launch`."""
    ours, host_is_back, responses = sampler(1), threading.Event(), []
    monkeypatch.setattr(ours.local, "choices", dataclasses.replace(ours.local.choices, launch_blocks=True))

    def holding(compile):
        return lambda *arguments: compile(*arguments) if host_is_back.wait(20) else pytest.fail("The host waited.")

    for program in (ours.prefill, ours.decode):
        monkeypatch.setattr(program, "compile", holding(program.compile))
    with ours.open(VARIABLES, 1.0) as stream:
        for request in REQUESTS:
            stream.submit(request)
        while len(responses) < len(REQUESTS):
            host_is_back.clear()
            stream.launch()
            host_is_back.set()
            responses += stream.collect()
    for response in responses:
        check(REQUESTS[response.tag], response, 1.0)


@pytest.mark.slow
def test_devices_in_a_rings_order_sample_the_same(monkeypatch):
    monkeypatch.setattr("jax.experimental.mesh_utils.create_device_mesh", lambda _, x: [x[0], x[2], x[1]])
    ours = sampler.__wrapped__(3)
    assert [device.id for device in ours.mesh.devices.flat] == [0, 2, 1]
    for request, response in zip(REQUESTS, sample(ours, VARIABLES, REQUESTS, 1.0)[0], strict=True):
        check(request, response, 1.0)


def test_every_host_gets_the_weights_split_over_its_own_devices():
    """Four devices stand for two hosts of two."""
    layout = Layout(jax.devices()[:4], "fsdp")
    resharded = layer_by_layer(jax.jit(functools.partial(reshard, layout, 2, jnp.float32)), VARIABLES)
    parts = [
        np.asarray(x.data) for x in resharded["params"]["layers_1"]["mlp"]["down_proj"]["weight"].addressable_shards
    ]
    whole = VARIABLES["params"]["layers"]["mlp"]["down_proj"]["weight"][1]
    np.testing.assert_array_equal(np.concatenate(parts, axis=1), np.tile(whole, (1, 2)))


def test_the_predicted_bytes_are_those_on_a_device():
    ours = sampler(3)
    predicted = sampler_bytes(SPEC, jnp.float32, 3, ours.shape.max_prompt, ours.shape.max_response, lora_rank=2)

    def on_one_device(tree):
        return sum(x.addressable_shards[0].data.nbytes for x in jax.tree.leaves(tree))

    assert predicted.weights == on_one_device(layer_by_layer(ours.reshard, VARIABLES))
    assert 1 <= predicted.slot * ours.shape.slots / on_one_device(ours.new_cache()) < 1.1
    assert [predicted.slots_within(predicted.total(5) + 1, wanted) for wanted in (3, 9)] == [3, 5]
    assert predicted.slots_within(0, 9) == 0


def test_draws_follow_the_distribution():
    logits = np.full(768, -1e30, np.float32)
    support = [0, 3, 255, 256, 300, 699]
    logits[support] = [0.0, 1.0, -1.0, 0.5, 2.0, -0.5]

    def draw_at(position):
        one_part = functools.partial(draw, key=np.array([1, 2], np.uint32), position=position, greedy=False, vocab=700)
        return jax.vmap(one_part, axis_name=AXIS)(logits.reshape(3, 256))[0][0]

    tokens = jax.jit(jax.vmap(draw_at))(np.arange(6000))
    expected = 6000 * special.softmax(logits.astype(float))[support]
    assert stats.chisquare(np.bincount(tokens, minlength=700)[support], expected).pvalue > 0.01


def test_in_bfloat16_adapters_too_small_to_merge_reach_the_sampler():
    """Each entry of this adapter's product is rounded away if it is added to the weight, but together they count."""
    model = LanguageModel(dataclasses.replace(SPEC, layers=1), Compute(jnp.bfloat16, lora_rank=1), KNOWN)
    params = noisy_params(model.spec)
    # Attention yields 1 everywhere, and the entries of each row of the output projection cancel.
    attention = params["layers"]["self_attn"]
    attention["v_proj"] = {"weight": np.zeros((1, 16, 32), np.float32), "bias": np.ones((1, 16), np.float32)}
    attention["o_proj"]["weight"] = np.tile(np.float32([4, -4]), (1, 32, 16))
    adapter = {"a": np.full((1, 1, 32), 2.0**-8, np.float32), "b": RNG.choice(np.float32([-1, 1]), (1, 32, 1))}
    weight = attention["o_proj"]["weight"]
    assert np.all((weight + adapter["b"] @ adapter["a"]).astype(jnp.bfloat16) == weight)

    variables = {"params": params, "lora": {"layers": {"self_attn": {"o_proj": adapter}}}}
    layout, request = Layout(jax.devices()[:1], "pmap"), Request(0, PROMPTS[1], (0,), 12)
    (response,), _ = sample(Sampler(model, (), SamplerShape(1, 20, 12), layout, layout), variables, [request], 1.0)
    with_adapter, without = (
        expected_logp(request, response, 1.0, model, x)[np.arange(12), response.ids]
        for x in (variables, {"params": params})
    )
    assert np.abs(response.logp - with_adapter).max() < 0.05 < np.abs(response.logp - without).mean() / 3
