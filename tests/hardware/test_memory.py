from types import SimpleNamespace
from unittest.mock import Mock

import jax
import psutil
import pytest
from tiny import tiny_config

from pcsd_jax.analysis.fit import abstract_run, described_devices
from pcsd_jax.commands import launch
from pcsd_jax.errors import DoesNotFit, UserError
from pcsd_jax.hardware.compiling import bytes_on_device
from pcsd_jax.hardware.devices import CHOICES, GPU_SHARE, PEAKS
from pcsd_jax.settings import load_config
from pcsd_jax.training import plan as memory
from pcsd_jax.training.experiment import load_method
from pcsd_jax.training.plan import make_plan


@pytest.mark.parametrize("command", ["train", "evaluate"])
def test_the_3b_config_on_a_laptop_stops_before_any_download(tmp_path, monkeypatch, capsys, command):
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(total=16 * memory.GIB))
    monkeypatch.setattr("huggingface_hub.snapshot_download", lambda *_, **__: pytest.fail("it downloaded"))
    monkeypatch.chdir(tmp_path)  # Both commands would write below runs/.
    with pytest.raises(SystemExit) as stop:
        launch(command, ["--config=alfworld", f"--config.env.data_dir={tmp_path}/none"])
    assert stop.value.code == 3 and "make quickstart" in capsys.readouterr().err
    assert not list(tmp_path.iterdir())


def plan_on_gpus(monkeypatch, gib, count=1, **overrides):
    monkeypatch.setattr("pcsd_jax.training.plan.device_memory", lambda device: gib * memory.GIB)
    monkeypatch.setitem(CHOICES, "cpu", CHOICES["gpu"])
    config = load_config("alfworld", overrides)
    return make_plan(config, jax.devices()[:count], method=load_method(config))


def h100(share):
    whole = int(79.1 * memory.GIB)
    described = {"platform": "gpu", "device_kind": "H100", "device_memory_bytes_limit": whole}
    return SimpleNamespace(**described, memory_stats=lambda: {"bytes_limit": share * whole})


def test_a_gpu_has_only_jaxs_share_and_says_how_to_raise_it_where_that_helps():
    memory.check_fit({"a step": 65.8 * memory.GIB}, h100(GPU_SHARE))
    with pytest.raises(DoesNotFit, match=r"59\.3\d GiB.*MEM_FRACTION=0\.94"):
        memory.check_fit({"a step": 65.8 * memory.GIB}, h100(0.75))
    with pytest.raises(DoesNotFit, match=r"H100\. Use more devices"):
        memory.check_fit({"a step": 100 * memory.GIB}, h100(0.75))


def test_7b_is_too_much_for_an_80_gb_gpu_unless_the_advice_is_taken(monkeypatch):
    gib, model = 79.1 * GPU_SHARE, {"model.path": "Qwen/Qwen2.5-7B-Instruct"}
    with pytest.raises(DoesNotFit, match=r"more devices.*lora_rank=32"):
        plan_on_gpus(monkeypatch, gib, **model)
    for plan in (
        plan_on_gpus(monkeypatch, gib, 4, **model),
        plan_on_gpus(monkeypatch, gib, **model | {"model.lora_rank": 32}),
    ):
        assert plan.resident_bytes < plan.usable_bytes / 2


def test_weights_that_fsdp_cannot_split_are_counted_whole(monkeypatch):
    one, three, four = (plan_on_gpus(monkeypatch, 80, count).resident_bytes for count in (1, 3, 4))
    assert three == one and four == pytest.approx(one / 4, rel=0.04)
    with pytest.raises(DoesNotFit):
        plan_on_gpus(monkeypatch, 40, 3)


def test_a_frozen_model_that_is_not_kept_is_not_counted(monkeypatch):
    kept, dropped = (plan_on_gpus(monkeypatch, 80, **{"method": "grpo", "loss.kl_coef": x}) for x in (0.01, 0.0))
    assert kept.resident_bytes - dropped.resident_bytes == 2 * memory.parameter_count(kept.spec)


def test_supervised_training_is_planned_without_a_frozen_model_or_a_sampler(monkeypatch):
    sft = {"sft.data": ("chats.jsonl",)}
    plan = plan_on_gpus(monkeypatch, 50, **sft)
    assert plan.resident_bytes == 12 * memory.parameter_count(plan.spec)  # the weights and Adam's two moments
    with pytest.raises(DoesNotFit):
        plan_on_gpus(monkeypatch, 50)
    plan_on_gpus(monkeypatch, 9, **sft | {"model.lora_rank": 8})
    with pytest.raises(DoesNotFit, match="for sampling"):
        plan_on_gpus(monkeypatch, 9, **{"model.lora_rank": 8})


@pytest.mark.parametrize(("skills_tokens", "kept"), [(1280, 8), (1281, 6), (20_000, 0)])
def test_longer_skills_keep_to_the_room_that_the_plan_leaves_for_prefixes(tiny_model, skills_tokens, kept):
    run = abstract_run(tiny_config(tiny_model), jax.devices()[:1], skills_tokens)
    planned = run.plan.resident_bytes - 4 * 4 * memory.parameter_count(run.plan.spec)  # without the weights and moments
    assert run.programs.kept_prefixes == kept
    assert kept * bytes_on_device(run.programs.teacher.prefix_shapes().memory) <= planned


def test_an_80_gb_gpu_decodes_all_episodes_at_once_and_keeps_its_activations(monkeypatch):
    plan = plan_on_gpus(monkeypatch, 79.1 * GPU_SHARE)
    assert (plan.slots(2048, 512), plan.compute.remat) == (128, "light") and plan.micro_tokens >= 3072


def test_less_memory_means_fewer_slots_and_more_recomputation_unless_the_config_says(monkeypatch):
    plan = plan_on_gpus(monkeypatch, 60)
    assert 1 < plan.slots(2048, 512) < 128 and plan.compute.remat == "full"
    plan = plan_on_gpus(monkeypatch, 60, **{"rollout.slots": 3, "train.micro_tokens": 700, "train.remat": "light"})
    assert (plan.slots(2048, 512), plan.micro_tokens, plan.compute.remat) == (3, 700, "light")


@pytest.mark.parametrize("teacher", [{"teacher": "ema"}, {"teacher_path": "Qwen/Qwen2.5-7B-Instruct"}])
def test_a_teacher_with_weights_of_its_own_is_counted(monkeypatch, teacher):
    with pytest.raises(DoesNotFit):
        plan_on_gpus(monkeypatch, 60, **teacher)


@pytest.mark.parametrize(
    "topology", ["v5e-8", "v5e:2x2x1", "v4:2x2", "v5e:0x4", "v5e:1000x1000", "h100", "h100:2x4", "h100:0", "k80:1"]
)
def test_a_bad_topology_is_answered_with_examples(topology):
    with pytest.raises(UserError, match="v5e:2x4"):
        described_devices(topology)


@pytest.mark.parametrize(("version", "has_plugin"), [("0.12.1", True), ("0.10.2", False)])
def test_a_jax_that_cannot_compile_for_an_absent_gpu_is_told_which_can(monkeypatch, version, has_plugin):
    monkeypatch.setattr(jax, "__version__", version)
    monkeypatch.setattr("importlib.util.find_spec", lambda name: has_plugin)
    with pytest.raises(UserError, match=r'pip install "jax\[cuda12\]==0\.10\.2"'):
        described_devices("h100:1")


def test_tpu7x_has_its_peaks_for_each_jax_device():
    assert PEAKS["TPU7x"][:2] == (2307e12 / 2, 7380e9 / 2)  # Google gives them for a chip of two devices.


@pytest.mark.parametrize(
    ("error", "status", "words"),
    [
        (jax.errors.JaxRuntimeError("RESOURCE_EXHAUSTED: Out of memory"), 3, "lora_rank"),
        (type("HttpError", (Exception,), {"__module__": "gcsfs.retry"})("401"), 2, "credentials"),
    ],
)
def test_a_full_device_or_a_refusing_bucket_gives_advice(monkeypatch, capsys, error, status, words):
    monkeypatch.setattr("pcsd_jax.training.loop.train", Mock(side_effect=error))
    with pytest.raises(SystemExit) as stop:
        launch("train", ["--config=quickstart"])
    assert stop.value.code == status and words in capsys.readouterr().err
