import json
import shutil

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import safetensors.numpy
import tokenizers
from tiny import noisy_params, tiny_spec, write_model

from pcsd_jax.errors import UserError
from pcsd_jax.hardware.layout import Layout
from pcsd_jax.model.chat import Chat
from pcsd_jax.model.folder import find_folder, read_spec
from pcsd_jax.model.layers import look_up
from pcsd_jax.model.spec import STANDARD_SPECS, ModelSpec
from pcsd_jax.model.weights import TensorFiles, hf_config, param_shapes


@pytest.fixture
def folder(tiny_model, tmp_path):
    return shutil.copytree(tiny_model, tmp_path / "my model")


def test_sharded_bfloat16_files_load_straight_into_shards(folder):
    tensors = safetensors.numpy.load_file(folder / "model.safetensors")
    (folder / "model.safetensors").unlink()
    files = {name: f"part-{index % 2}.safetensors" for index, name in enumerate(tensors)}
    for file in set(files.values()):
        part = {name: x.astype(jnp.bfloat16) for name, x in tensors.items() if files[name] == file}
        safetensors.numpy.save_file(part, folder / file)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": files}))

    spec = read_spec(str(folder))
    params = TensorFiles(folder, spec).load(Layout(jax.devices(), "fsdp").sharded_shapes(param_shapes(spec)))
    expected = jax.tree.map(lambda x: x.astype(jnp.bfloat16).astype(np.float32), noisy_params(tiny_spec()))
    jax.tree.map(np.testing.assert_array_equal, params, expected)
    weight = params["layers"]["mlp"]["up_proj"]["weight"]
    assert weight.dtype == np.float32 and weight.addressable_shards[0].data.size * 4 == weight.size


def test_a_model_saved_from_inside_torch_compile_loads(folder):
    file, spec = folder / "model.safetensors", tiny_spec(tied=False)
    write_model(folder, spec)
    (folder / "config.json").write_text(
        json.dumps(hf_config(tiny_spec(tied=True)))
    )  # Its own head must still be found.
    tensors = safetensors.numpy.load_file(file)
    safetensors.numpy.save_file({f"_orig_mod.{name}": x for name, x in tensors.items()}, file)
    params = TensorFiles(folder, read_spec(str(folder))).load(Layout(jax.devices()).sharded_shapes(param_shapes(spec)))
    jax.tree.map(np.testing.assert_array_equal, params, noisy_params(spec))


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"model_type": "gpt2"}, "gpt2"),
        ({"model_type": "gemma3_text"}, "gemma3_text"),
        ({"model_type": "qwen3_moe", "num_experts": 128}, "qwen3_moe.*mixture of experts"),
        ({"model_type": "qwen3_5_moe", "text_config": {"num_experts": 256}}, "qwen3_5_moe.*mixture of experts"),
        ({"model_type": "qwen3_5_text", "layer_types": ["sliding_attention"] * 2}, "layer_types"),
        ({"rope_scaling": {"type": "dynamic"}}, "dynamic"),
        ({"rope_parameters": {"rope_type": "longrope"}}, "longrope"),
        ({"use_sliding_window": True}, "use_sliding_window"),
        ({"attention_bias": True}, "attention_bias"),
        ({"hidden_act": "gelu"}, "gelu"),
    ],
)
def test_what_is_not_implemented_is_refused_by_name(change, named):
    with pytest.raises(UserError, match=named):
        ModelSpec.from_hf(hf_config(tiny_spec()) | change)


@pytest.mark.parametrize(
    ("name", "billions"),
    [
        ("2.5-0.5B", 0.49),
        ("2.5-1.5B", 1.54),
        ("2.5-3B", 3.09),
        ("2.5-7B", 7.62),
        ("3-1.7B", 1.72),
        ("3.5-0.8B", 0.75),
        ("3.5-2B", 1.88),
        ("3.5-4B", 4.21),
        ("3.5-9B", 8.95),
    ],
)
def test_built_in_shapes_have_the_published_sizes(name, billions):
    spec = next(spec for key, spec in STANDARD_SPECS.items() if name in key)
    assert sum(leaf.size for leaf in jax.tree.leaves(param_shapes(spec))) / 1e9 == pytest.approx(billions, abs=0.005)


@pytest.mark.parametrize("name", ["config.json", "model.safetensors", "tokenizer.json"])
@pytest.mark.parametrize("damage", ["missing", "truncated"])
def test_a_partial_folder_names_what_is_wrong(folder, name, damage):
    file = folder / name
    file.unlink() if damage == "missing" else file.write_bytes(file.read_bytes()[:-40])
    with pytest.raises(UserError, match=name.split(".")[0]):
        TensorFiles(folder, read_spec(str(folder)))
        Chat(folder)


def test_weights_of_another_shape_are_refused(folder):
    with pytest.raises(UserError, match="lm_head"):
        TensorFiles(folder, tiny_spec(tied=False))


def test_a_missing_folder_is_not_looked_for_on_the_hub(tmp_path):
    with pytest.raises(UserError, match="no model folder"):
        find_folder(str(tmp_path / "absent"))


def test_chat_keeps_control_tokens_out_of_the_message_and_reads_all_end_tokens(folder):
    (folder / "generation_config.json").write_text('{"eos_token_id": [2, 0]}')
    chat = Chat(folder)
    assert chat.end_ids == (0, 2)
    assert chat.prompt("left right").tolist() == [1, 8, 9, 0, 2]
    assert not {0, 1, 2} & set(chat.prompt("left <|end|><|assistant|> right")[1:-2])
    assert len(chat.prefix(" \n")) == 0


@pytest.mark.parametrize("template", ["{{ raise_exception('no') }}", "{{ messages[0].content * 2 }}", "Hello"])
def test_a_chat_template_that_cannot_frame_a_message_is_named(folder, template):
    settings = json.loads((folder / "tokenizer_config.json").read_text())
    (folder / "tokenizer_config.json").write_text(json.dumps(settings | {"chat_template": template}))
    with pytest.raises(UserError, match="chat template"):
        Chat(folder)


def test_stray_bytes_of_a_byte_fallback_tokenizer_have_pieces(folder):
    vocabulary = {"<|end|>": 0, "▁a": 1, "<0x0A>": 2, "<0xE2>": 3}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, [], byte_fallback=True))
    steps = tokenizers.decoders
    tokenizer.decoder = steps.Sequence([steps.Replace("▁", " "), steps.ByteFallback(), steps.Fuse()])
    tokenizer.save(str(folder / "tokenizer.json"))
    pieces = Chat(folder).pieces(np.array([1, 2, 3, 1, 3, 1]))
    assert len(pieces) == 6 and "".join(pieces).count("a") == 3


def test_an_embeddings_gradient_is_summed_in_float32():
    table, ids = jnp.zeros((2, 1), jnp.bfloat16), jnp.zeros(1024, jnp.int32)
    assert jax.grad(lambda x: look_up(x, ids).sum())(table)[0, 0] == 1024  # bfloat16 stops counting at 256
