"""Chooses a run's sizes for its devices, and estimates its memory before anything is downloaded or compiled.

The choices follow from the config and the device's size alone, so a resumed run and `fit` make the same ones.
"""

import dataclasses
import functools
import logging
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import psutil
from ml_collections import ConfigDict

from pcsd_jax.errors import DoesNotFit, UserError
from pcsd_jax.hardware.compiling import bytes_on_device
from pcsd_jax.hardware.devices import GPU_SHARE, gpu_share
from pcsd_jax.hardware.layout import Layout
from pcsd_jax.learning.packing import Packer, bin_shapes, chat_shapes
from pcsd_jax.mixtures import has_chats
from pcsd_jax.model.attention import TILE
from pcsd_jax.model.folder import read_spec
from pcsd_jax.model.layers import Compute
from pcsd_jax.model.logprobs import LanguageModel, Variables
from pcsd_jax.model.pages import MOST_MASKED_TOKENS, PAGE, ROW_COPIES
from pcsd_jax.model.spec import DELTA_NET, ModelSpec, byte_count, delta_net_memory, memory_shapes
from pcsd_jax.model.weights import param_shapes
from pcsd_jax.objective.builtin import METHODS
from pcsd_jax.objective.methods import Method
from pcsd_jax.sampling.draw import NO_TRUNCATION, Truncation
from pcsd_jax.sampling.sampler import Sampler, SamplerShape, sampler_bytes

GIB = 2**30
USABLE = 0.92  # The rest of a device's memory is left for programs' code and for fragmentation.
KEPT_SKILL_TEXTS, SKILLS_TOKENS = 8, 1280  # The plan leaves room for this many prefixes of this length.
SAMPLER_SCRATCH = 0.05  # The sampler's programs may need this share of the usable memory while they run.

log = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class Plan:
    """A run's devices and sizes. It builds the parts whose shapes depend on them."""

    config: ConfigDict
    layout: Layout
    local: Layout  # this host's devices
    spec: ModelSpec
    teacher_spec: ModelSpec | None  # of `teacher_path`
    compute: Compute
    micro_tokens: int
    usable_bytes: float  # of each device
    resident_bytes: float  # those of them that are taken throughout the run

    def model(self, known_ids: int, spec: ModelSpec | None = None) -> LanguageModel:
        """Returns the policy, or with `spec` another model that is run in the same way."""
        spec, compute = spec or self.spec, self.compute
        kernel = _kernel(self.config, self.layout, compute.dtype, spec)
        # Unrolled layers move far fewer bytes on a GPU. A scan keeps memory tight, and compiles a layer's loops once.
        needs_scan = compute.remat == "full" or compute.sharded or compute.lora_rank or spec.is_recurrent
        compute = dataclasses.replace(compute, kernel=kernel, unrolled=kernel == "cudnn" and not needs_scan)
        return LanguageModel(spec, compute, known_ids, self.config.rollout.temperature)

    def frozen_shapes(self, spec: ModelSpec | None = None) -> Variables:
        """Returns the shapes and shardings of weights that are not trained."""
        return {"params": self.layout.sharded_shapes(param_shapes(spec or self.spec), self.compute.dtype)}

    def packer(self, longest_row: int) -> Packer:
        multiple = math.lcm(self.config.train.length_step or TILE, PAGE if self.compute.kernel == "xla" else TILE)
        if has_chats(self.config):
            return Packer(len(self.layout.devices), chat_shapes(self.micro_tokens, longest_row, multiple), True)
        several = parameter_count(self.spec) >= self.layout.choices.tiny_model
        pads_rows = self.compute.kernel == "cudnn"
        shapes = bin_shapes(self.micro_tokens, longest_row, multiple, pads_rows=pads_rows, several=several)
        # Each row loses about a page to its ends. Smaller pages take longer to pack, which pays only for short rows.
        recurs = self.spec.is_recurrent or (self.teacher_spec or self.spec).is_recurrent
        page = 4 if several and longest_row <= 512 and not recurs else PAGE
        return Packer(len(self.layout.devices), tuple(shape._replace(page=page) for shape in shapes))

    def sampler(
        self,
        model: LanguageModel,
        end_ids: tuple[int, ...],
        max_prompt: int,
        max_response: int,
        truncation: Truncation = NO_TRUNCATION,
    ) -> Sampler:
        slots = self.slots(max_prompt, max_response)
        shape = SamplerShape(slots, max_prompt, max_response, self.config.rollout.sync_tokens)
        return Sampler(model, end_ids, shape, self.layout, self.local, truncation)

    def slots(self, max_prompt: int, max_response: int) -> int:
        """Chooses how many responses a device decodes at a time."""
        episodes, choices, devices = _episodes(self.config, self.layout), self.layout.choices, len(self.local.devices)
        if self.config.rollout.slots:
            return min(episodes, self.config.rollout.slots)
        wanted = min(math.ceil(episodes * (choices.spare_slots if devices >= 4 else 1)), choices.most_slots)
        needs = sampler_bytes(self.spec, self.compute.dtype, devices, max_prompt, max_response, self.compute.lora_rank)
        return max(1, needs.slots_within((1 - SAMPLER_SCRATCH) * self.usable_bytes - self.resident_bytes, wanted))

    def scores_with_whole_weights(self, spec: ModelSpec, tokens: int) -> bool:
        """Says whether a device has room for a whole copy of a model while it scores `tokens` at a time."""
        weights_and_mlp = (parameter_count(spec) + tokens * 4 * spec.mlp_width) * self.compute.dtype.itemsize
        return self.resident_bytes + weights_and_mlp + _logit_bytes(spec, self.compute.logit_chunk) < self.usable_bytes

    def describe(self) -> str:
        devices = self.layout.devices
        return f"{len(devices)} × {devices[0].device_kind}, {self.compute.dtype}, {self.compute.kernel} attention"


def make_plan(
    config: ConfigDict, devices: Sequence[Any] | None = None, trains: bool = True, method: Method = METHODS["pcsd"]
) -> Plan:
    """Raises DoesNotFit if even a low estimate of the run's memory is too much."""
    layout = Layout(devices or jax.devices(), config.parallel)
    local = Layout([device for device in layout.devices if device.process_index == jax.process_index()])
    if trains and config.train.optimizer == "muon" and layout.is_sharded:
        raise UserError(
            "Muon needs whole matrices, and parallel=fsdp splits them over the devices. Set parallel to pmap, or "
            "train.optimizer to adamw."
        )
    spec = read_spec(config.model.path)
    teacher_spec = read_spec(config.teacher_path) if config.teacher_path and trains else None
    dtype = jnp.dtype(layout.choices.dtype if config.model.dtype == "auto" else config.model.dtype)
    kernel, rollout = _kernel(config, layout, dtype, spec), config.rollout

    if advice := layout.unsplit_advice(param_shapes(spec)):
        log.warning(advice)
    held = Footprint(config, spec, teacher_spec, layout, dtype, kernel == "cudnn", trains, method)
    longest = rollout.max_prompt_tokens, rollout.max_response_tokens
    sampler = sampler_bytes(spec, dtype, len(local.devices), *longest, config.model.lora_rank)
    least = {"sampling": sampler.total(min(rollout.slots or 1, _episodes(config, layout))), "a step": held.gradient}
    if config.sft.data:  # Supervised training samples nothing.
        del least["sampling"]
    check_fit({phase: held.resident + needs for phase, needs in least.items()}, local.devices[0], advice)

    usable = USABLE * device_memory(local.devices[0])
    micro_tokens, remat = held.micro_batch(usable)
    compute = Compute(
        dtype=dtype,
        kernel=kernel,
        xla_tile=layout.choices.xla_tile,
        wave=layout.choices.wave,
        remat=remat,
        logit_chunk=min(layout.choices.logit_chunk, micro_tokens),
        lora_rank=config.model.lora_rank,
        lora_scale=config.model.lora_alpha / max(config.model.lora_rank, 1),
        sharded=layout.is_sharded,
    )
    return Plan(config, layout, local, spec, teacher_spec, compute, micro_tokens, usable, held.resident + held.prefixes)


def _episodes(config: ConfigDict, layout: Layout) -> int:
    """Returns a device's share of an update's episodes."""
    return math.ceil(config.rollout.tasks * config.rollout.group_size / len(layout.devices))


def _kernel(config: ConfigDict, layout: Layout, dtype: Any, spec: ModelSpec) -> str:
    """cuDNN's attention needs half precision, and a head size that is a multiple of 8 and within the card's limit."""
    fastest = layout.choices.kernel
    suits_cudnn = dtype == jnp.bfloat16 and spec.head_size in range(8, layout.choices.cudnn_head_size + 1, 8)
    return "xla" if config.model.attention == "xla" or (fastest == "cudnn" and not suits_cudnn) else fastest


def kept_skill_texts(longest_skills: int) -> int:
    """Returns how many of the teacher's prefixes fit the room for them. All are padded to the longest's length."""
    padded = math.ceil(max(longest_skills, SKILLS_TOKENS) / TILE) * TILE
    return KEPT_SKILL_TEXTS * SKILLS_TOKENS // padded


def device_memory(device: Any) -> float:
    """Returns the bytes that JAX may use. CPU devices share the host's memory, and JAX takes only part of a GPU's."""
    if device.platform == "cpu":
        return psutil.virtual_memory().total / jax.local_device_count()
    whole = getattr(device, "device_memory_bytes_limit", math.inf)
    if device.platform == "tpu" and whole < math.inf:
        return whole
    try:
        return (device.memory_stats() or {}).get("bytes_limit", whole)
    except jax.errors.JaxRuntimeError:  # The device is only compiled for.
        return whole * gpu_share()


def check_fit(needs: dict[str, float], device: Any, first_advice: str = "") -> None:
    """Raises DoesNotFit if any phase needs too much. `needs` gives the bytes on each device in each phase."""
    phase, limit = max(needs, key=needs.__getitem__), device_memory(device)
    if needs[phase] <= limit:
        return
    if device.platform == "cpu":
        first_advice = "On a CPU, start with `make quickstart` (--config=quickstart)."
    elif device.platform == "gpu" and needs[phase] < GPU_SHARE * getattr(device, "device_memory_bytes_limit", 0):
        first_advice = f"Give it more of the card: set XLA_PYTHON_CLIENT_MEM_FRACTION={GPU_SHARE} before JAX starts."
    raise DoesNotFit(
        f"This run needs at least {needs[phase] / GIB:.2f} GiB on each device for {phase}, and JAX has "
        f"{limit / GIB:.2f} GiB of each {device.device_kind}. " + f"{first_advice} {DoesNotFit.advice}".lstrip()
    )


@functools.cache
def parameter_count(spec: ModelSpec) -> int:
    return sum(leaf.size for leaf in jax.tree.leaves(param_shapes(spec)))


@dataclasses.dataclass(frozen=True)
class Footprint:
    """Estimates the bytes that a run keeps on one device."""

    config: ConfigDict
    spec: ModelSpec
    teacher_spec: ModelSpec | None  # of `teacher_path`
    layout: Layout
    dtype: Any  # of the computation
    copies_rows: bool  # whether attention copies pages into plain rows, as cuDNN's does
    trains: bool
    method: Method

    @property
    def resident(self) -> float:
        """Counts the frozen model, the trained weights with Adam's two moments, and the teacher's own weights."""
        keeps_frozen = not self.trains or self.config.model.lora_rank
        keeps_frozen = keeps_frozen or (not self.config.sft.data and self.method.needs_frozen_model(self.config))
        frozen = [spec for spec in (keeps_frozen and self.spec, self.teacher_spec) if spec]
        float32_copies = 4 if self.config.teacher == "ema" else 3
        return sum(self._weights(spec, self.dtype) for spec in frozen) + float32_copies * self.gradient

    @property
    def prefixes(self) -> float:
        one = memory_shapes(self.teacher_spec or self.spec, SKILLS_TOKENS, self.dtype)
        return KEPT_SKILL_TEXTS * byte_count(one) if self.trains and not self.config.sft.data else 0

    @functools.cached_property
    def gradient(self) -> float:
        """The size of a float32 copy of the trained weights. Adapters are too small to count."""
        return self._weights(self.spec, "float32") if self.trains and not self.config.model.lora_rank else 0

    def micro_batch(self, usable: float) -> tuple[int, str]:
        """Chooses the tokens that a device takes at a time, and the rematerialisation."""
        train, choices, rollout = self.config.train, self.layout.choices, self.config.rollout
        longest_row = rollout.max_prompt_tokens + rollout.max_response_tokens
        # A micro-batch need not be larger than a device's share of a mini-batch of typical rows.
        typical_row = longest_row / 4
        share = train.minibatch_rows * typical_row / len(self.layout.devices)
        sizes = [size for size in choices.micro_tokens if size <= max(share, 4096)]
        if train.micro_tokens:
            sizes = [train.micro_tokens]

        def largest(remat: str) -> int:
            fitting = [size for size in sizes if self.step(max(size, longest_row), remat) < usable]
            return max(fitting, default=0)

        remat = train.remat
        if remat == "auto":
            enough = choices.light_remat_tokens_sharded if self.layout.is_sharded else choices.light_remat_tokens
            remat = "light" if largest("light") >= min(enough, sizes[0]) else "full"
        # The longest row has to fit in any case, so a smaller micro-batch than that would save nothing.
        least = max((size for size in sizes if size <= longest_row), default=sizes[-1])
        return largest(remat) or least, remat

    def step(self, tokens: int, remat: str) -> float:
        """Estimates the step's peak. Its terms follow the compilers' buffers for the 3B and 7B models."""
        spec, itemsize, choices = self.spec, self.dtype.itemsize, self.layout.choices
        projections = 2 * spec.width + 2 * spec.mlp_width + max(_mixed_width(spec, kind) for kind in spec.period)
        if self.config.model.lora_rank:
            projections *= 2  # The adapters' outputs are kept too.
        if self.copies_rows:
            projections += (ROW_COPIES - 1) * spec.heads * spec.head_size  # Attention's output is kept as padded rows.
        kept = spec.layers * (projections if remat == "light" else spec.width)
        table = spec.vocab * spec.width
        # The compiler's own copies are all the weights once converted, or else about one more float32 table.
        copies = self._weights(spec, self.dtype) if choices.converts_all_layers else table * 4
        throughout = self.resident + self.prefixes + self.gradient + copies + tokens * kept * itemsize

        # The embedding and the head are whole, and have float32 gradients. The head's waits while the layers run.
        at_the_tables = table * (itemsize + 4) * (1 if spec.tied else 2) + _logit_bytes(spec, choices.logit_chunk)
        if self.method.divergence:  # It needs the teacher's head, a second gradient of the student's, and more logits.
            teacher = self.teacher_spec or spec
            throughout += (teacher.vocab + tokens) * teacher.width * itemsize
            at_the_tables += table * 4 + _logit_bytes(spec, choices.logit_chunk)
        in_a_layer = table * 4 + 4 * tokens * projections * itemsize
        if self.copies_rows and has_chats(self.config):
            # A chat's bin is one row under a mask. cuDNN's workspace then holds a block's scores, for every head.
            in_a_layer += spec.heads * min(tokens, MOST_MASKED_TOKENS) * tokens * itemsize
        if spec.is_recurrent:  # Every page has a state and its gradient, and the rule's inputs are in float32.
            state = byte_count(delta_net_memory(spec.delta_net, self.dtype))
            in_a_layer += tokens * (2 * state / PAGE + 4 * 4 * spec.delta_net.channels)
        return throughout + max(at_the_tables, in_a_layer)

    def _weights(self, spec: ModelSpec, dtype: Any) -> int:
        return bytes_on_device(self.layout.sharded_shapes(param_shapes(spec), jnp.dtype(dtype)))


def _mixed_width(spec: ModelSpec, kind: str) -> int:
    """Counts the numbers that light remat keeps for each token in a layer's attention or delta rule."""
    if kind == DELTA_NET:
        return spec.delta_net.channels + spec.delta_net.num_value_heads * spec.delta_net.value_head_dim
    return ((2 + spec.gates_attention) * spec.heads + 2 * spec.kv_heads) * spec.head_size


def _logit_bytes(spec: ModelSpec, tokens: int) -> int:
    return tokens * spec.vocab * 8
