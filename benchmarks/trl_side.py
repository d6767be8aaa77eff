"""TRL's side of beside_trl.py: its own GRPOTrainer, with a config's settings."""

import os
import time
from pathlib import Path
from typing import Any

os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"  # The hub's client reads this when it is imported.

import numpy as np
import safetensors.torch
import torch
from datasets import Dataset
from measuring import peak_host_bytes
from ml_collections import ConfigDict
from torch_model import start_torch
from transformers import AutoModelForCausalLM, AutoTokenizer, TrainerCallback
from trl import GRPOConfig, GRPOTrainer
from trl.trainer.utils import pad

from pcsd_jax.envs.dataset.rewards import load_rewards
from pcsd_jax.model.folder import find_folder
from pcsd_jax.user_code import import_object


class UpdateClock(TrainerCallback):
    def __init__(self) -> None:
        self.seconds: list[float] = []

    def on_step_begin(self, *_: Any, **__: Any) -> None:
        self._start = time.perf_counter()

    def on_step_end(self, *_: Any, **__: Any) -> None:
        self.seconds.append(time.perf_counter() - self._start)


def run(fields: dict[str, Any], questions: list[dict], batch: list[dict], gradient_file: Path) -> dict[str, Any]:
    """Trains on the questions in their order. Then writes the untrained model's gradient for `batch`."""
    start_torch("cpu")  # For a fair race, this sets the memory allocator as it is set on our side.
    config, clock = ConfigDict(fields), UpdateClock()
    folder = find_folder(config.model.path)
    trainer = GRPOTrainer(
        model=AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32),
        processing_class=AutoTokenizer.from_pretrained(folder),
        reward_funcs=[import_object(reward.path) for reward in load_rewards(config.env.reward).values()],
        train_dataset=Dataset.from_list(questions),
        args=same_settings(config, gradient_file.parent),
        callbacks=[clock],
    )
    trainer.train()
    lengths = [row["completions/mean_length"] for row in trainer.state.log_history if "completions/mean_length" in row]
    result = {"seconds": clock.seconds, "reply_tokens": np.mean(lengths), "peak_bytes": peak_host_bytes()}

    model = trainer.model
    model.load_state_dict(AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32).state_dict())
    model.zero_grad()
    # transformers drops the gradient of the padding token's embedding. In SmolLM2 that token also ends each message.
    model.get_input_embeddings().padding_idx = None
    loss = trainer.compute_loss(model, as_inputs(batch))
    loss.backward()
    safetensors.torch.save_file({name: x.grad for name, x in model.named_parameters()}, gradient_file)
    return result | {"loss": loss.item()}


def same_settings(config: ConfigDict, folder: Path) -> GRPOConfig:
    rollout, train = config.rollout, config.train
    return GRPOConfig(
        output_dir=str(folder),
        max_steps=train.updates,
        per_device_train_batch_size=rollout.tasks,  # Micro-batches are faster than one batch, in half the memory.
        gradient_accumulation_steps=rollout.group_size,
        num_generations=rollout.group_size,
        max_completion_length=rollout.max_response_tokens,
        temperature=rollout.temperature,
        shuffle_dataset=False,
        loss_type="dapo",  # the mean over all tokens
        epsilon=config.loss.clip,
        beta=0.0,
        learning_rate=train.learning_rate,
        lr_scheduler_type="constant",
        weight_decay=train.weight_decay,
        max_grad_norm=train.max_grad_norm,
        bf16=False,  # Both sides use float32.
        gradient_checkpointing=False,  # TRL's default would only slow it down here.
        use_cpu=True,
        seed=config.seed,
        logging_steps=1,
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
    )


def as_inputs(batch: list[dict]) -> dict[str, torch.Tensor]:
    def padded(name: str, side: str, dtype: torch.dtype) -> tuple[torch.Tensor, torch.Tensor]:
        rows = [torch.tensor(row[name], dtype=dtype) for row in batch]
        return pad(rows, 0, side), pad([torch.ones(len(row), dtype=torch.long) for row in rows], 0, side)

    prompt_ids, prompt_mask = padded("prompt_ids", "left", torch.long)
    completion_ids, completion_mask = padded("response_ids", "right", torch.long)
    return {
        "prompt_ids": prompt_ids,
        "prompt_mask": prompt_mask,
        "completion_ids": completion_ids,
        "completion_mask": completion_mask,
        "old_per_token_logps": padded("old_logp", "right", torch.float32)[0],
        "advantages": padded("advantage", "right", torch.float32)[0],
        "num_items_in_batch": completion_mask.sum(),
    }
