"""Model folders as other trainers leave them. The expected weights are worked out in plain NumPy."""

import json
import shutil

import huggingface_hub
import jax
import numpy as np
import pytest
from flax.traverse_util import flatten_dict
from safetensors.numpy import load_file, save_file
from tiny import tiny_spec, write_model

from pcsd_jax.errors import UserError
from pcsd_jax.hardware.layout import Layout
from pcsd_jax.model.chat import Chat
from pcsd_jax.model.folder import copy_tokenizer, find_folder, read_config, read_spec
from pcsd_jax.model.weights import TensorFiles, param_shapes, save_model, tensor_names

EMBEDDING, HEAD = "model.embed_tokens.weight", "lm_head.weight"
QUERY, DOWN = "model.layers.0.self_attn.q_proj", "model.layers.1.mlp.down_proj"


def noise(*shape):
    return np.random.default_rng(shape).standard_normal(shape, np.float32)


FACTORS = {
    f"{QUERY}.lora_A.weight": noise(4, 32),
    f"{QUERY}.lora_B.weight": noise(64, 4),
    f"{DOWN}.lora_A.weight": noise(4, 48),
    f"{DOWN}.lora_B.weight": noise(32, 4),
}


@pytest.fixture
def folder(tiny_model, tmp_path):
    return shutil.copytree(tiny_model, tmp_path / "my model")


@pytest.fixture
def base(folder):
    return load_file(folder / "model.safetensors")


def write_adapter(folder, tensors=FACTORS, **settings):
    folder.mkdir(exist_ok=True)
    (folder / "adapter_config.json").write_text(json.dumps({"peft_type": "LORA", "r": 4, "lora_alpha": 12} | settings))
    save_file({f"base_model.model.{name}": x for name, x in tensors.items()}, folder / "adapter_model.safetensors")
    return folder


def with_factors(base, query_scale=3.0, down_scale=3.0):
    merged = dict(base)
    for module, scale in ((QUERY, query_scale), (DOWN, down_scale)):
        update = FACTORS[f"{module}.lora_B.weight"] @ FACTORS[f"{module}.lora_A.weight"]
        merged[f"{module}.weight"] = base[f"{module}.weight"] + scale * update
    return merged


def open_model(path):
    spec = read_spec(str(path))
    return TensorFiles(find_folder(str(path)), spec)


def load(path):
    """Loads into shards on all devices, so that each shard's part of an update is checked."""
    files = open_model(path)
    return files.load(Layout(jax.devices(), "fsdp").sharded_shapes(param_shapes(files.spec)))


def assert_loads_as(path, expected):
    spec, found = read_spec(str(path)), {}
    for key, weight in flatten_dict(jax.device_get(load(path))).items():
        found |= zip(tensor_names(key, spec), weight if key[0] == "layers" else [weight], strict=True)
    assert found.keys() == expected.keys()
    for name in expected:
        np.testing.assert_allclose(found[name], expected[name], atol=1e-5, err_msg=name)


def test_a_head_that_differs_in_one_number_is_kept_though_the_config_says_tied(folder, base, monkeypatch):
    monkeypatch.setattr("pcsd_jax.model.tensors._ROWS_AT_A_TIME", 8)
    head = base[EMBEDDING].copy()
    save_file(base | {HEAD: head}, folder / "model.safetensors")
    assert_loads_as(folder, base)
    tied_fingerprint = open_model(folder).fingerprint()
    head[-1, -1] += 1
    save_file(base | {HEAD: head}, folder / "model.safetensors")
    assert_loads_as(folder, base | {HEAD: head})
    assert open_model(folder).fingerprint() != tied_fingerprint
    with pytest.raises(UserError, match="no place for: lm_head"):
        TensorFiles(folder, tiny_spec(tied=True))


def test_a_tied_model_may_be_stored_as_its_head(folder, base):
    save_file({HEAD if name == EMBEDDING else name: x for name, x in base.items()}, folder / "model.safetensors")
    assert_loads_as(folder, base)


def test_the_quickstart_has_the_fingerprint_that_stored_runs_hold():
    assert open_model("quickstart").fingerprint() == "54a7b71118a5151b"


@pytest.mark.parametrize("place", ["beside", "verl", "alone"])
def test_an_adapter_is_applied_wherever_it_is(folder, base, tmp_path, place):
    without_adapter = open_model(folder).fingerprint()
    adapter = {"beside": folder, "verl": folder / "lora_adapter", "alone": tmp_path / "adapter"}[place]
    # Weights beside an adapter take precedence over the base that it names.
    write_adapter(adapter, base_model_name_or_path=str(folder) if place == "alone" else "/absent")
    path = adapter if place == "alone" else folder
    assert_loads_as(path, with_factors(base))
    assert open_model(path).fingerprint() != without_adapter
    assert Chat(path).prompt("left").tolist() == [1, 8, 0, 2]


@pytest.mark.parametrize(
    ("settings", "scales"),
    [
        ({"use_rslora": True}, (6, 6)),
        ({"alpha_pattern": {"proj": 1, r"1\.mlp\.down_proj": 2, "down_proj": 5}}, (3, 0.5)),
        ({"r": 9, "rank_pattern": {"q_proj": 4, "^model.layers.1.*": 4}}, (3, 3)),
    ],
)
def test_an_adapters_scale_follows_its_settings(folder, base, settings, scales):
    before = open_model(write_adapter(folder, lora_alpha=1)).fingerprint()
    write_adapter(folder, **settings)
    assert_loads_as(folder, with_factors(base, *scales))
    assert open_model(folder).fingerprint() != before


def test_an_adapter_on_a_tied_embedding_leaves_the_head_as_it_was(folder, base):
    a, b = noise(4, 20), noise(32, 4)
    write_adapter(folder, {"model.embed_tokens.lora_embedding_A": a, "model.embed_tokens.lora_embedding_B": b})
    assert_loads_as(folder, base | {EMBEDDING: base[EMBEDDING] + 3 * (b @ a).T, HEAD: base[EMBEDDING]})


def test_saved_modules_replace_the_bases_and_are_exported_as_a_plain_model(folder, base, tmp_path):
    saved = {EMBEDDING: noise(24, 32), HEAD: -noise(24, 32), "model.norm.weight": noise(32)}
    (folder / "generation_config.json").write_text('{"eos_token_id": [0, 2]}')
    adapter = write_adapter(tmp_path / "adapter", FACTORS | saved, base_model_name_or_path=str(folder))
    for name in ("tokenizer.json", "tokenizer_config.json"):
        shutil.move(folder / name, adapter)
    assert_loads_as(adapter, with_factors(base) | saved)

    out = tmp_path / "out"
    save_model(out, read_config(adapter), load(adapter))
    copy_tokenizer(adapter, out)
    config = json.loads((out / "config.json").read_text())
    assert (config["tie_word_embeddings"], config["vocab_size"]) == (False, 24)
    assert_loads_as(out, with_factors(base) | saved)
    assert Chat(out).end_ids == Chat(adapter).end_ids == (0, 2)


@pytest.mark.parametrize(
    ("tensors", "settings", "words"),
    [
        (FACTORS, {"use_dora": True}, "use_dora=True.*merge_and_unload"),
        (FACTORS, {"peft_type": "IA3"}, "IA3"),
        (FACTORS, {"init_lora_weights": "pissa"}, "pissa"),
        (FACTORS, {"layer_replication": [[0, 2]]}, "layer_replication"),
        (FACTORS, {"lora_alpha": 0}, "lora_alpha=0.*verl"),
        (FACTORS, {"r": 8}, "of rank 8"),
        ({}, {}, "holds no tensors"),
        ({f"{QUERY}.lora_A.weight": noise(4, 32)}, {}, "no matrices .*q_proj"),
        (FACTORS | {f"{QUERY}.lora_A.weight": noise(4, 16)}, {}, "that fit its base"),
        (FACTORS | {f"{QUERY}.lora_magnitude_vector": noise(64)}, {}, "no place for: .*lora_magnitude_vector"),
    ],
)
def test_an_adapter_that_cannot_be_applied_is_refused_by_name(folder, tensors, settings, words):
    write_adapter(folder, tensors, **settings)
    with pytest.raises(UserError, match=words):
        open_model(folder)


@pytest.mark.parametrize("missing", ["adapter_config.json", "adapter_model.safetensors"])
def test_half_an_adapter_is_not_overlooked(folder, missing):
    (write_adapter(folder / "lora_adapter") / missing).unlink()
    with pytest.raises(UserError, match=missing):
        open_model(folder)


def test_an_adapter_without_a_base_says_where_to_name_one(folder, tmp_path):
    chained = write_adapter(folder)
    for settings in ({}, {"base_model_name_or_path": "/absent"}, {"base_model_name_or_path": str(chained)}):
        with pytest.raises(UserError, match="Correct base_model_name_or_path"):
            open_model(write_adapter(tmp_path / "adapter", **settings))


def test_an_adapter_in_another_subfolder_earns_a_warning(folder, base, monkeypatch):
    warnings = []
    monkeypatch.setattr("pcsd_jax.model.folder.log.warning", lambda text, *values: warnings.append(text % values))
    write_adapter(folder / "checkpoint-5")
    assert_loads_as(folder, base)
    assert "checkpoint-5 is not applied" in warnings[0]


@pytest.mark.parametrize("name", ["v_head.summary.weight", f"{QUERY}.bias", "model.layers.2.input_layernorm.weight"])
def test_a_trained_tensor_that_would_go_unused_is_an_error(folder, base, name):
    buffers = {"model.layers.0.self_attn.rotary_emb.inv_freq": noise(8), "model.rotary_emb.cos_cached": noise(8)}
    save_file(base | buffers, folder / "model.safetensors")
    assert_loads_as(folder, base)
    save_file(base | buffers | {name: noise(8)}, folder / "model.safetensors")
    with pytest.raises(UserError, match=f"no place for: {name}\\. "):
        open_model(folder)


@pytest.mark.parametrize("prefix", ["model.language_model.language_model.language_model.", "module.model.", ""])
def test_a_wrong_prefix_is_named(folder, base, prefix):
    save_file({prefix + name.removeprefix("model."): x for name, x in base.items()}, folder / "model.safetensors")
    with pytest.raises(UserError, match=f"wrong prefix '{prefix}'"):
        open_model(folder)


@pytest.mark.parametrize("value", [-np.inf, np.nan])
def test_a_tensor_that_is_not_finite_is_named_when_it_is_loaded(folder, base, value):
    base[f"{DOWN}.weight"][-1, -1] = value
    save_file(base, folder / "model.safetensors")
    with pytest.raises(UserError, match=f"NaN in {DOWN}.weight"):
        load(folder)


def test_a_folder_that_is_no_model_is_refused(folder, tmp_path):
    (folder / "model.safetensors").rename(folder / "pytorch_model.bin")
    (tmp_path / "run").mkdir()
    (tmp_path / "run/config.json").write_text('{"format": 1, "config": {}}')
    for path, lacking in ((folder, "model.safetensors"), (tmp_path, "config.json"), (tmp_path / "run", "model_type")):
        with pytest.raises(UserError, match=f"has no {lacking}"):
            open_model(path)


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """Serves the folders in tmp_path/hub/us, filtered by the client's own rules. Returns that folder and the cache."""
    served, cache = tmp_path / "hub/us", tmp_path / "cache/us"

    def download(name, revision, allow_patterns, tqdm_class):
        source, target = served.parent / name, cache.parent / name
        names = [file.relative_to(source).as_posix() for file in source.rglob("*.*")]
        for file in huggingface_hub.utils.filter_repo_objects(names, allow_patterns=allow_patterns):
            if not (target / file).exists():
                (target / file).parent.mkdir(parents=True, exist_ok=True)
                shutil.copy(source / file, target / file)
        return target

    def metadata(name, revision):
        weight_map = dict.fromkeys(load_file(served.parent / name / "model.safetensors"), "model.safetensors")
        return huggingface_hub.utils.SafetensorsRepoMetadata(None, False, weight_map, {})

    monkeypatch.setattr(huggingface_hub, "snapshot_download", download)
    monkeypatch.setattr(huggingface_hub, "get_safetensors_metadata", metadata)
    return served, cache


def test_adapters_and_own_heads_come_from_the_hub_too(hub, base):
    served, cache = hub
    for name in ("base", "verl", "head"):
        write_model(served / name)
    write_adapter(served / "base/checkpoint-5")
    assert read_spec("us/base").tied
    assert [file.name for file in (cache / "base").rglob("*")] == ["config.json"]

    write_adapter(served / "adapter", base_model_name_or_path="us/base")
    write_adapter(served / "verl/lora_adapter")
    save_file(base | {HEAD: -base[EMBEDDING]}, served / "head/model.safetensors")
    assert_loads_as("us/adapter", with_factors(base))
    assert_loads_as("us/verl", with_factors(base))
    assert_loads_as("us/head", base | {HEAD: -base[EMBEDDING]})
    assert not (cache / "base/checkpoint-5").exists()
