"""Random Qwen3.5 checkpoints that transformers wrote, against transformers on one unpacked row at a time."""

import functools
import shutil

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import safetensors.numpy
from flax.traverse_util import flatten_dict
from tiny import tiny_config, write_model

from pcsd_jax.hardware.layout import Layout
from pcsd_jax.learning.packing import Packer, Row, Shape, lay_out
from pcsd_jax.model import delta_net, logprobs
from pcsd_jax.model.folder import read_spec
from pcsd_jax.model.layers import Compute
from pcsd_jax.model.logprobs import LanguageModel
from pcsd_jax.model.tensors import plain_name
from pcsd_jax.model.weights import TensorFiles, param_shapes, tensor_names
from pcsd_jax.runs import identity
from pcsd_jax.runs.checkpoints import Checkpoints
from pcsd_jax.runs.export import export
from pcsd_jax.runs.folder import Workdir
from pcsd_jax.sampling import cache as states
from pcsd_jax.sampling.sampler import Request, Sampler, SamplerShape
from pcsd_jax.training.experiment import set_up
from pcsd_jax.training.state import initial_snapshot, load_frozen

pytestmark = pytest.mark.slow

VOCAB, SHAPE = 50, Shape(tokens=256, rows=8, length=96)
TEXT = {
    "vocab_size": VOCAB,
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 32,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 8,
    "linear_value_head_dim": 12,
    "rope_parameters": {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [2, 1, 1]},
}


def saved(model, folder):
    import torch

    torch.manual_seed(0)
    for name, parameter in model.named_parameters():  # States fade slowly, so that a leak lasts.
        torch.nn.init.normal_(parameter, {"A_log": -3, "norm.weight": 1}.get(name.split("linear_attn.")[-1], 0), 0.15)
    model.eval().save_pretrained(folder)
    return folder, model


@pytest.fixture(scope="module")
def published(tmp_path_factory):
    """As Qwen publishes them: tied, in periods of four layers, with a vision tower and a multi-token predictor."""
    import transformers

    text = TEXT | {"num_hidden_layers": 8, "tie_word_embeddings": True}
    vision = {"depth": 1, "hidden_size": 8, "intermediate_size": 8, "num_heads": 1, "out_hidden_size": 32}
    config = transformers.Qwen3_5Config(text_config=text, vision_config=vision, tie_word_embeddings=True)
    folder, model = saved(transformers.Qwen3_5ForConditionalGeneration(config), tmp_path_factory.mktemp("published"))
    tensors = safetensors.numpy.load_file(folder / "model.safetensors") | {"mtp.fc.weight": np.eye(3, dtype=np.float16)}
    safetensors.numpy.save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    return folder, model


@pytest.fixture(scope="module")
def text_only(tmp_path_factory):
    import transformers

    config = transformers.Qwen3_5TextConfig(**TEXT, num_hidden_layers=2, full_attention_interval=2)
    return saved(transformers.Qwen3_5ForCausalLM(config), tmp_path_factory.mktemp("text"))


def load(folder, **compute):
    spec = read_spec(str(folder))
    params = TensorFiles(folder, spec).load(Layout(jax.devices()[:1]).sharded_shapes(param_shapes(spec)))
    return LanguageModel(spec, Compute(**compute), VOCAB), {"params": params}


def their_logp(model, prompt, response):
    import torch

    ids = torch.tensor(np.r_[prompt, response].astype(int))
    logp = model(input_ids=ids[None], use_cache=False).logits[0, len(prompt) - 1 : -1].log_softmax(-1)
    return logp[torch.arange(len(response)), ids[len(prompt) :]]


def assert_same_logp(model, rows, found):
    for (prompt, response), logp in zip(rows, found, strict=False):
        expected = their_logp(model, prompt, response).detach()
        np.testing.assert_allclose(logp[: len(response)], expected, atol=1e-4, err_msg="log-probs differ")


def packed_rows():
    """A shared header, a group's prompt, a chat's next turn, and rows that share nothing."""
    random = np.random.default_rng(0)
    header, first, second, reply, *others = (random.integers(VOCAB, size=n) for n in (20, 29, 2, 16, 7, 3, 9, 5, 15))
    prompt = np.r_[header, first]
    pairs = [(prompt, reply), (prompt, others[0]), (np.r_[header, second], others[1])]
    pairs += [(np.r_[prompt, reply, second], others[2]), (second, others[3]), (first[:1], others[4])]
    (batch,) = Packer(1, (SHAPE,)).split([Row(*pair) for pair in pairs])
    return [(row.prompt_ids, row.response_ids) for row in batch.bins[0]], lay_out(batch.bins[0], SHAPE, 16)


def test_logp_and_gradients_of_packed_and_shared_rows(published):
    (folder, theirs), (rows, batch) = published, packed_rows()
    model, variables = load(folder, wave=2)

    def total(variables, batch):
        logp, _ = model.score(model.forward(variables, batch[0]), *batch)
        return logp.sum(), logp

    grads, logp = jax.jit(jax.grad(total, has_aux=True))(variables, batch)
    assert_same_logp(theirs, rows, logp)
    sum(their_logp(theirs, *row).sum() for row in rows).backward()
    expected = {plain_name(name): x.grad.numpy() for name, x in theirs.named_parameters() if x.grad is not None}
    for path, grad in flatten_dict(grads["params"]).items():
        wanted = np.stack([expected.pop(name) for name in tensor_names(path, model.spec)]).reshape(grad.shape)
        assert np.linalg.norm(grad - wanted) < 1e-3 * np.linalg.norm(wanted), path
    assert not expected


def check_scores(checkpoint, prefix_length):
    (folder, theirs), (rows, batch) = checkpoint, packed_rows()
    model, variables = load(folder)
    skills = np.random.default_rng(1).integers(VOCAB, size=64)  # Beyond `prefix_length` they are padding.

    def score(variables, batch):
        prefix = model.read_prefix(variables, jnp.asarray(skills), jnp.array(prefix_length)) if prefix_length else None
        return model.score(model.forward(variables, batch[0], prefix), *batch)[0]

    rows = [(np.r_[skills[:prefix_length], prompt], response) for prompt, response in rows]
    assert_same_logp(theirs, rows, jax.jit(score)(variables, batch))


@pytest.mark.parametrize("prefix_length", [2, 37])
def test_logp_after_a_prefix(text_only, prefix_length):
    check_scores(text_only, prefix_length)


def test_a_peft_adapter_on_a_published_model(published, tmp_path):
    import peft

    patterns = {"alpha_pattern": {"language_model.layers.1.linear_attn.out_proj": 5}}
    settings = peft.LoraConfig(r=2, target_modules="all-linear", init_lora_weights=False, **patterns)
    theirs = peft.get_peft_model(type(published[1]).from_pretrained(published[0]), settings)
    theirs.save_pretrained(tmp_path)
    check_scores((tmp_path, theirs), 0)


def check_sampler(checkpoint, shape):
    """Five chats in three slots. Three have one prompt, and a stop rule cuts every other reply after decoding it."""
    (folder, theirs), layout, random = checkpoint, Layout(jax.devices()[:1]), np.random.default_rng(2)
    model, variables = load(folder)
    prompts = [random.integers(VOCAB, size=70)] * 3 + [random.integers(VOCAB, size=size) for size in (3, 1)]
    with Sampler(model, (0,), shape, layout, layout).open(variables, 1.0) as stream:
        for turn, chats in enumerate([range(3)] * 3 + [range(5), range(3, 5)]):
            stop = (lambda ids: 2 if len(ids) >= 4 else None) if turn % 2 else None
            for chat in chats:
                stream.submit(Request(chat, prompts[chat], (chat, turn), 5 + 3 * chat, stop))
            responses = []
            while len(responses) < len(chats):
                stream.launch()
                responses += stream.collect()
            assert_same_logp(theirs, [(prompts[x.tag], x.ids) for x in responses], [x.logp for x in responses])
            for x in responses:
                prompts[x.tag] = np.r_[prompts[x.tag], x.ids, random.integers(VOCAB, size=x.tag * 9)]
    assert stream.statistics.prefill_tokens < stream.statistics.prompt_tokens / 4


SMALL, LONG = SamplerShape(3, 200, 20), SamplerShape(3, 300, 20)  # The long one also decodes a single slot alone.


def test_sampling_with_reused_slots_stop_rules_and_chats(text_only):
    check_sampler(text_only, LONG)


def from_the_page_before(tree):
    return tree._replace(parent=jnp.arange(len(tree.parent)) - 1)


def leak_state_between_rows(patch):
    scan = delta_net.tree_scan
    patch(delta_net, "tree_scan", lambda step, tree, *rest: scan(step, from_the_page_before(tree), *rest))


def leak_window_between_rows(patch):
    scan, recur, trees = delta_net.tree_scan, logprobs.recur_over_pages, []

    def leaky(sizes, tree, *rest):
        trees.append(tree)
        return recur(sizes, from_the_page_before(tree), *rest)

    patch(logprobs, "recur_over_pages", leaky)
    patch(delta_net, "tree_scan", lambda step, _, *rest: scan(step, trees[-1], *rest))


def leak_padding_into_state(patch):
    patch(delta_net.Projected, "keeping", lambda self, _: self)


def leak_padding_into_window(patch):
    patch(delta_net, "window_after", lambda window, qkv, _: qkv[-len(window) :])


def leak_cut_reply(part, patch):
    """A slot that is rewound keeps this part of its live memory."""
    restore = states.LayerStates.restore

    def leaky(self, source, target):
        return restore(self._replace(saved=self.saved._replace(**{part: getattr(self.live, part)})), source, target)

    patch(states.LayerStates, "restore", leaky)


@pytest.mark.parametrize(
    ("leak", "check", "setting"),
    [
        (leak_state_between_rows, check_scores, 0),
        (leak_window_between_rows, check_scores, 0),
        (leak_padding_into_state, check_scores, 37),
        (leak_padding_into_window, check_scores, 37),
        (functools.partial(leak_cut_reply, "state"), check_sampler, SMALL),
        (functools.partial(leak_cut_reply, "window"), check_sampler, SMALL),
    ],
)
def test_a_planted_leak_fails_those_checks(text_only, monkeypatch, leak, check, setting):
    leak(monkeypatch.setattr)
    with pytest.raises(AssertionError, match="log-probs differ"):
        check(text_only, setting)


@pytest.mark.parametrize(("checkpoint", "lora_rank"), [("published", 0), ("published", 2), ("text_only", 0)])
def test_an_export_loads_as_the_originals_class_with_our_logp(request, tmp_path, checkpoint, lora_rank):
    (folder, original), base, out = request.getfixturevalue(checkpoint), tmp_path / "base", tmp_path / "out"
    shutil.copytree(folder, write_model(base), dirs_exist_ok=True)  # with a tokenizer
    config, workdir = tiny_config(base, model__lora_rank=lora_rank), Workdir(tmp_path / "run")
    experiment, random = set_up(config, jax.devices()[:1]), np.random.default_rng(0)
    trained = initial_snapshot(experiment.plan, experiment.method, experiment.tensors).state.trained
    moved = jax.tree.map(lambda x: np.asarray(x) + 0.03 * random.standard_normal(x.shape, np.float32), trained)
    identity.record(workdir, config, experiment.fingerprints(), "")
    checkpoints = Checkpoints(workdir)
    checkpoints.save(1, {"weights": jax.device_put(moved)}, {})
    checkpoints.wait()
    export(workdir.path, str(out))

    theirs, report = type(original).from_pretrained(out, output_loading_info=True)
    assert not any(report.values()) and theirs.config.architectures == [type(original).__name__]
    model, (rows, batch) = LanguageModel(experiment.plan.spec, experiment.plan.compute, VOCAB), packed_rows()
    score = jax.jit(lambda variables, batch: model.score(model.forward(variables, batch[0]), *batch)[0])
    assert_same_logp(theirs, rows, score(load_frozen(experiment.plan, experiment.tensors) | moved, batch))
    if checkpoint == "published":
        before, after = (safetensors.numpy.load_file(x / "model.safetensors") for x in (base, out))
        assert before.keys() == after.keys()
        for name in [name for name in before if name.startswith(("mtp.", "model.visual."))]:
            np.testing.assert_array_equal(before[name], after[name], strict=True)
