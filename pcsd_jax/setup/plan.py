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
from pcsd_jax.learning.packing import Packer, bin_shapes
from pcsd_jax.model.attention import TILE, fastest_kernel
from pcsd_jax.model.folder import read_spec
from pcsd_jax.model.layers import Compute
from pcsd_jax.model.logprobs import LanguageModel, Variables
from pcsd_jax.model.pages import PAGE
from pcsd_jax.model.spec import ModelSpec
from pcsd_jax.model.weights import param_shapes
from pcsd_jax.sampling.sampler import Sampler, SamplerShape
from pcsd_jax.setup.memory import Memory, check_fit, parameter_count

TINY_MODEL = 10**7  # With fewer parameters, compiling a second shape takes longer than computing its padding.

log = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class Plan:
    config: ConfigDict
    layout: Layout
    local: Layout  # this host's devices
    spec: ModelSpec
    teacher_spec: ModelSpec | None  # of `teacher_path`
    memory: Memory
    compute: Compute
    micro_tokens: int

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
        pads_rows, several = self.compute.kernel == "cudnn", parameter_count(self.spec) >= TINY_MODEL
        shapes = bin_shapes(self.micro_tokens, longest_row, multiple, pads_rows=pads_rows, several=several)
        return Packer(len(self.layout.devices), shapes)

    def sampler(self, model: LanguageModel, end_ids: tuple[int, ...], max_prompt: int, max_response: int) -> Sampler:
        slots = self.memory.slots(max_prompt, max_response)
        shape = SamplerShape(slots, max_prompt, max_response, self.config.rollout.sync_tokens)
        return Sampler(model, end_ids, shape, self.layout, self.local)

    def describe(self) -> str:
        devices = self.layout.devices
        return f"{len(devices)} × {devices[0].device_kind}, {self.compute.dtype}, {self.compute.kernel} attention"


def make_plan(config: ConfigDict, devices: Sequence[Any] | None = None, trains: bool = True) -> Plan:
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
    automatic_dtype = "float32" if layout.platform == "cpu" else "bfloat16"
    dtype = jnp.dtype(automatic_dtype if config.model.dtype == "auto" else config.model.dtype)

    if advice := layout.unsplit_advice(param_shapes(spec)):
        log.warning(advice)
    memory = Memory(config, spec, teacher_spec, layout, local, dtype, trains)
    check_fit(memory.least_needs(), local.devices[0])
    micro_tokens, remat = memory.micro_batch()
    compute = Compute(
        dtype=dtype,
        kernel=_kernel(config, layout, dtype, spec),
        xla_tile=64 if layout.platform == "cpu" else 512,
        remat=remat,
        logit_chunk=min(memory.logit_chunk, micro_tokens),
        lora_rank=config.model.lora_rank,
        lora_scale=config.model.lora_alpha / max(config.model.lora_rank, 1),
        sharded=layout.is_sharded,
    )
    return Plan(config, layout, local, spec, teacher_spec, memory, compute, micro_tokens)


def _kernel(config: ConfigDict, layout: Layout, dtype: Any, spec: ModelSpec) -> str:
    return "xla" if config.model.attention == "xla" else fastest_kernel(layout.devices[0], dtype, spec.head_size)
