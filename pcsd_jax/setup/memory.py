"""Estimates a run's memory before anything is downloaded or compiled, and chooses the sizes that depend on it.

The choices follow from the config and the size of the device alone. They never depend on timing, so that a resumed run
and `launch/fit.py` make the same ones.
"""

import dataclasses
import functools
import math
from typing import Any

import jax
import psutil
from ml_collections import ConfigDict

from pcsd_jax.errors import DoesNotFit
from pcsd_jax.hardware.layout import Layout
from pcsd_jax.hardware.start import GPU_SHARE, gpu_share
from pcsd_jax.model.memory import byte_count, memory_shapes
from pcsd_jax.model.spec import ModelSpec
from pcsd_jax.model.weights import param_shapes
from pcsd_jax.sampling.memory import SamplerBytes, sampler_bytes

GIB = 2**30
USABLE = 0.92  # The rest of a device's memory is left for programs' code and for fragmentation.
SAMPLER_SCRATCH = 0.05  # The share of that which the sampler's programs may need while they run.
KEPT_SKILL_TEXTS, SKILLS_TOKENS = 8, 1280  # What is assumed of the teacher's prefixes.
MOST_SLOTS = {"cpu": 64, "gpu": 256, "tpu": 128}
# By the forecast, micro-batches of more than 10,240 tokens lose as much to padding as they save in calls.
MICRO_TOKENS = {"cpu": (4096, 2048, 1024), "accelerator": (10240, 8192, 6144, 5120, 4096, 3072, 2048, 1024)}
LOGIT_CHUNK = {"cpu": 256, "accelerator": 1024}


def device_memory(device: Any) -> float:
    """The bytes that JAX may use. A CPU's devices share the host's memory, and of a GPU's JAX takes only a share."""
    if device.platform == "cpu":
        return psutil.virtual_memory().total / jax.local_device_count()
    whole = getattr(device, "device_memory_bytes_limit", math.inf)
    if device.platform == "tpu" and whole < math.inf:
        return whole
    try:
        return (device.memory_stats() or {}).get("bytes_limit", whole)
    except jax.errors.JaxRuntimeError:  # The device is only compiled for.
        return whole * gpu_share()


def check_fit(needs: dict[str, float], device: Any) -> None:
    """`needs` gives the bytes on each device in each phase."""
    phase, limit = max(needs, key=needs.__getitem__), device_memory(device)
    if needs[phase] <= limit:
        return
    first_advice = ""
    if device.platform == "cpu":
        first_advice = "On a CPU, start with `make quickstart` (--config=quickstart). "
    elif device.platform == "gpu" and needs[phase] < GPU_SHARE * getattr(device, "device_memory_bytes_limit", 0):
        first_advice = f"Give it more of the card: set XLA_PYTHON_CLIENT_MEM_FRACTION={GPU_SHARE} before JAX starts. "
    raise DoesNotFit(
        f"This run needs at least {needs[phase] / GIB:.2f} GiB on each device for {phase}, and JAX has "
        f"{limit / GIB:.2f} GiB of each {device.device_kind}. {first_advice}{DoesNotFit.advice}"
    )


@functools.cache
def parameter_count(spec: ModelSpec) -> int:
    return sum(leaf.size for leaf in jax.tree.leaves(param_shapes(spec)))


@dataclasses.dataclass(frozen=True)
class Memory:
    """One device's memory in one run. All sizes are bytes on that device."""

    config: ConfigDict
    spec: ModelSpec
    teacher_spec: ModelSpec | None  # of `teacher_path`
    layout: Layout
    local: Layout  # this host's devices
    dtype: Any  # of the computation
    trains: bool

    def least_needs(self) -> dict[str, float]:
        """Lower bounds for each phase. `launch/fit.py` gives exact figures for a TPU."""
        rollout = self.config.rollout
        sampler = self._sampler(rollout.max_prompt_tokens, rollout.max_response_tokens)
        slots = min(rollout.slots or 1, self._episodes)
        return {"sampling": self._resident + sampler.total(slots), "a step": self._resident + self._gradient}

    def slots(self, max_prompt: int, max_response: int) -> int:
        """How many responses a device decodes at a time."""
        if self.config.rollout.slots:
            return min(self._episodes, self.config.rollout.slots)
        # On a host with many chips, spare slots let a prompt go to a chip that would otherwise be idle in prefill.
        has_many_chips = self._kind == "accelerator" and len(self.local.devices) >= 4
        wanted = min(math.ceil(self._episodes * (1.25 if has_many_chips else 1)), MOST_SLOTS[self.layout.platform])
        free = (1 - SAMPLER_SCRATCH) * self._usable - self._resident - self._prefixes
        return max(1, self._sampler(max_prompt, max_response).slots_within(free, wanted))

    def micro_batch(self) -> tuple[int, str]:
        """The tokens that a device takes at a time, and the rematerialisation."""
        train = self.config.train
        # A micro-batch need not be larger than a device's share of a mini-batch of typical rows.
        typical_row = self._longest_row / 4
        share = train.minibatch_rows * typical_row / len(self.layout.devices)
        sizes = [size for size in MICRO_TOKENS[self._kind] if size <= max(share, 4096)]
        if train.micro_tokens:
            sizes = [train.micro_tokens]

        def largest(remat: str) -> int:
            fitting = [size for size in sizes if self._step(max(size, self._longest_row), remat) < self._usable]
            return max(fitting, default=0)

        remat = train.remat
        if remat == "auto":
            # Keeping activations saves a quarter of the step. That is lost again if micro-batches get so small that
            # reading the weights, or under fsdp exchanging them, takes much of the time.
            enough = {"cpu": 1024, "accelerator": 8192 if self.layout.is_sharded else 3072}[self._kind]
            remat = "light" if largest("light") >= min(enough, sizes[0]) else "full"
        # The longest row has to fit in any case, so a smaller micro-batch than that would save nothing.
        least = max((size for size in sizes if size <= self._longest_row), default=sizes[-1])
        return largest(remat) or least, remat

    def scores_with_whole_weights(self, spec: ModelSpec, tokens: int) -> bool:
        """Whether a device has room for a whole copy of a model while it scores `tokens` at a time."""
        working = tokens * 4 * spec.mlp_width * self.dtype.itemsize + self._logits(spec)
        return self._resident + self._prefixes + parameter_count(spec) * self.dtype.itemsize + working < self._usable

    @property
    def logit_chunk(self) -> int:
        return LOGIT_CHUNK[self._kind]

    def _step(self, tokens: int, remat: str) -> float:
        """The step's peak. Its terms follow the TPU compiler's buffers for the 3B and 7B models."""
        spec, itemsize = self.spec, self.dtype.itemsize
        projections = 2 * spec.width + 2 * spec.mlp_width + (2 * spec.heads + 2 * spec.kv_heads) * spec.head_size
        if self.config.model.lora_rank:
            projections *= 2  # The adapters' outputs are kept too.
        kept = spec.layers * (projections if remat == "light" else spec.width)
        converted = self._held(spec) * itemsize  # XLA may convert all layers' weights at once.
        throughout = self._resident + self._prefixes + self._gradient + converted + tokens * kept * itemsize

        # The embedding and the head are whole, and have float32 gradients. The head's waits while the layers run.
        table = spec.vocab * spec.width
        at_the_tables = table * (itemsize + 4) * (1 if spec.tied else 2) + self._logits(spec)
        in_a_layer = table * 4 + 4 * tokens * projections * itemsize
        return throughout + max(at_the_tables, in_a_layer)

    @property
    def _kind(self) -> str:
        return "cpu" if self.layout.platform == "cpu" else "accelerator"

    @property
    def _usable(self) -> float:
        return USABLE * device_memory(self.local.devices[0])

    @property
    def _longest_row(self) -> int:
        return self.config.rollout.max_prompt_tokens + self.config.rollout.max_response_tokens

    @property
    def _gradient(self) -> float:
        """The size of a float32 copy of the trained weights. Adapters are too small to count."""
        return 4 * self._held(self.spec) if self.trains and not self.config.model.lora_rank else 0

    @property
    def _resident(self) -> float:
        """The frozen model, the trained weights with Adam's two moments, and any weights of the teacher's own."""
        float32_copies = 4 if self.config.teacher == "ema" else 3
        teacher = self._held(self.teacher_spec) if self.teacher_spec else 0
        return (self._held(self.spec) + teacher) * self.dtype.itemsize + float32_copies * self._gradient

    @property
    def _prefixes(self) -> float:
        return self._cache(self.teacher_spec or self.spec, KEPT_SKILL_TEXTS * SKILLS_TOKENS) if self.trains else 0

    @property
    def _episodes(self) -> int:
        """This device's share of an update's episodes."""
        return math.ceil(self.config.rollout.tasks * self.config.rollout.group_size / len(self.layout.devices))

    def _sampler(self, max_prompt: int, max_response: int) -> SamplerBytes:
        lora_rank = self.config.model.lora_rank
        return sampler_bytes(self.spec, self.dtype, len(self.local.devices), max_prompt, max_response, lora_rank)

    def _held(self, spec: ModelSpec) -> float:
        """How many of a model's parameters this device stores."""
        return parameter_count(spec) / (len(self.layout.devices) if self.layout.is_sharded else 1)

    def _logits(self, spec: ModelSpec) -> float:
        return self.logit_chunk * spec.vocab * 8

    def _cache(self, spec: ModelSpec, positions: int) -> float:
        return byte_count(memory_shapes(spec, positions, self.dtype))
