"""Loads a transformers model and samples from it, with the same advantages that ours has."""

import os
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch
import transformers
from measuring import Clock
from torch.nn.utils.rnn import pad_sequence

from pcsd_jax.errors import UserError
from pcsd_jax.hardware.devices import keep_freed_memory


def start_torch(platform: str) -> tuple[torch.device, Clock]:
    """The device that JAX calls `platform`, and a clock that waits for it."""
    transformers.logging.disable_progress_bar()
    torch.manual_seed(0)
    if platform == "cpu":
        keep_freed_memory()
        torch.set_num_threads(os.cpu_count() or 1)
        return torch.device("cpu"), Clock(lambda: None)
    if platform != "gpu" or not torch.cuda.is_available():
        raise UserError(f"Ours ran on a {platform}, which this PyTorch cannot use. Install a build that can.")
    return torch.device("cuda"), Clock(torch.cuda.synchronize)


def load(folder: Path, dtype: torch.dtype, device: torch.device) -> transformers.PreTrainedModel:
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=dtype, attn_implementation="sdpa")
    # Plain sampling, which no token ends: top-k and top-p would only cost time.
    model.generation_config = transformers.GenerationConfig(do_sample=True, top_k=0, pad_token_id=0)
    return model.to(device)


def generate(model: transformers.PreTrainedModel, prompts: Sequence[np.ndarray], tokens: int) -> np.ndarray:
    """[prompts, tokens], sampled in lock-step."""
    rows = [torch.tensor(prompt, dtype=torch.long) for prompt in prompts]
    ids = pad_sequence(rows, batch_first=True, padding_value=-1, padding_side="left").to(model.device)
    with torch.inference_mode():
        written = model.generate(ids.clamp(min=0), attention_mask=(ids >= 0).long(), max_new_tokens=tokens)
    if written.shape[1] != ids.shape[1] + tokens:
        raise RuntimeError(f"generate wrote {written.shape[1] - ids.shape[1]} tokens instead of {tokens}")
    return written[:, ids.shape[1] :].cpu().numpy()
