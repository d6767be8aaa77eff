"""How a run is laid over its devices. A plan holds only sizes and shapes: it reads no weights, tokenizer or data."""

import dataclasses
import logging
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from ml_collections import ConfigDict

from pcsd_jax.errors import UserError
from pcsd_jax.hardware.layout import Layout
from pcsd_jax.learning.packing import Packer, bin_shapes, chat_shapes
from pcsd_jax.model.attention import TILE
from pcsd_jax.model.folder import read_spec
from pcsd_jax.model.layers import Compute
from pcsd_jax.model.logprobs import LanguageModel, Variables
from pcsd_jax.model.pages import PAGE
from pcsd_jax.model.spec import ModelSpec
from pcsd_jax.model.weights import param_shapes
from pcsd_jax.objective.methods import METHODS, Method
from pcsd_jax.sampling.memory import sampler_bytes
from pcsd_jax.sampling.sampler import Sampler, SamplerShape
from pcsd_jax.sampling.truncation import NO_TRUNCATION, Truncation
from pcsd_jax.setup.memory import USABLE, Footprint, check_fit, device_memory, logit_bytes, parameter_count

SAMPLER_SCRATCH = 0.05  # The share of the usable memory that the sampler's programs may need while they run.

log = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class Plan:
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
        """The policy, or with `spec` another model that is run in the same way."""
        spec = spec or self.spec
        kernel = _kernel(self.config, self.layout, self.compute.dtype, spec)
        return LanguageModel(
            spec, dataclasses.replace(self.compute, kernel=kernel), known_ids, self.config.rollout.temperature
        )

    def frozen_shapes(self, spec: ModelSpec | None = None) -> Variables:
        """The shapes and shardings of weights that are not trained."""
        return {"params": self.layout.sharded_shapes(param_shapes(spec or self.spec), self.compute.dtype)}

    def packer(self, longest_row: int) -> Packer:
        multiple = math.lcm(self.config.train.length_step or TILE, PAGE if self.compute.kernel == "xla" else TILE)
        if self.config.env.dialogue != "rebuilt":
            return Packer(len(self.layout.devices), chat_shapes(self.micro_tokens, longest_row, multiple), True)
        several = parameter_count(self.spec) >= self.layout.choices.tiny_model
        pads_rows = self.compute.kernel == "cudnn"
        shapes = bin_shapes(self.micro_tokens, longest_row, multiple, pads_rows=pads_rows, several=several)
        return Packer(len(self.layout.devices), shapes)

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
        """How many responses a device decodes at a time."""
        episodes, choices, devices = _episodes(self.config, self.layout), self.layout.choices, len(self.local.devices)
        if self.config.rollout.slots:
            return min(episodes, self.config.rollout.slots)
        wanted = min(math.ceil(episodes * (choices.spare_slots if devices >= 4 else 1)), choices.most_slots)
        needs = sampler_bytes(self.spec, self.compute.dtype, devices, max_prompt, max_response, self.compute.lora_rank)
        return max(1, needs.slots_within((1 - SAMPLER_SCRATCH) * self.usable_bytes - self.resident_bytes, wanted))

    def scores_with_whole_weights(self, spec: ModelSpec, tokens: int) -> bool:
        """Whether a device has room for a whole copy of a model while it scores `tokens` at a time."""
        weights_and_mlp = (parameter_count(spec) + tokens * 4 * spec.mlp_width) * self.compute.dtype.itemsize
        return self.resident_bytes + weights_and_mlp + logit_bytes(spec, self.compute.logit_chunk) < self.usable_bytes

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
    """A device's share of an update's episodes."""
    return math.ceil(config.rollout.tasks * config.rollout.group_size / len(layout.devices))


def _kernel(config: ConfigDict, layout: Layout, dtype: Any, spec: ModelSpec) -> str:
    """cuDNN's attention needs half precision, and heads of 8, 16, ... or 128."""
    fastest = layout.choices.kernel
    unsuited = fastest == "cudnn" and not (dtype == jnp.bfloat16 and spec.head_size in range(8, 129, 8))
    return "xla" if config.model.attention == "xla" or unsuited else fastest
