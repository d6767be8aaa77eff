"""Opens safetensors files. A tensor is read only where it is sliced."""

import dataclasses
from pathlib import Path
from typing import Any

import ml_dtypes  # noqa: F401  Importing it teaches NumPy bfloat16.
import numpy as np
import safetensors

from pcsd_jax.errors import UserError

EMBEDDING = "model.embed_tokens.weight"
HEAD = "lm_head.weight"
NESTED_MODEL = "model.language_model."  # A model that also reads images has this prefix in place of "model.".
_ROWS_AT_A_TIME = 4096


@dataclasses.dataclass(frozen=True)
class LowRankUpdate:
    """An adapter adds scale · left @ right to a matrix."""

    left: np.ndarray  # [rows, rank] float32
    right: np.ndarray  # [rank, columns] float32
    scale: float


@dataclasses.dataclass(frozen=True)
class StoredTensor:
    stored_name: str
    source: Any  # This is a lazy slice of a safetensors file.
    update: LowRankUpdate | None = None

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.source.get_shape())

    def read(self, index: tuple[slice, ...] = ()) -> np.ndarray:
        """Reads the part that `index` selects, in the file's dtype, or in float32 if an update is added to it."""
        index = (*index, *[slice(None)] * (len(self.shape) - len(index)))
        values = self.source[index]
        if self.update is None:
            return values
        rows, columns = index
        return values.astype(np.float32) + self.update.scale * (self.update.left[rows] @ self.update.right[:, columns])

    def sample(self) -> bytes:
        """Returns the first row and any update, which tell trained tensors apart on every machine alike."""
        first_row = self.source[:1].tobytes() if self.shape else b""
        if self.update is None:
            return first_row
        return first_row + self.update.left.tobytes() + self.update.right.tobytes() + repr(self.update.scale).encode()


Tensors = dict[str, StoredTensor]


def plain_name(name: str) -> str:
    """Returns a tensor's name in a model that reads only text. torch.compile adds "_orig_mod." to what it wraps."""
    return name.replace("_orig_mod.", "").replace(NESTED_MODEL, "model.")


def open_file(path: Path) -> Tensors:
    """Returns the tensors by their plain names."""
    try:
        file: Any = safetensors.safe_open(path, framework="numpy")
    except (OSError, safetensors.SafetensorError) as error:
        raise UserError(f"Cannot read {path}: {error}. Copy the model again, whole.") from error
    names = file.keys()
    tensors = {plain_name(name): StoredTensor(name, file.get_slice(name)) for name in names}
    if len(tensors) < len(names):
        raise UserError(f"{path} holds a tensor twice, under names that differ by a wrapper. Save the model again.")
    return tensors


def has_own_head(tensors: Tensors) -> bool:
    """Whether there is an output layer that differs from the embedding. Many tied models store a copy of it."""
    if HEAD not in tensors or EMBEDDING not in tensors:
        return False
    head, embedding = tensors[HEAD], tensors[EMBEDDING]
    if head.shape != embedding.shape:
        return True
    row_count = head.shape[0]
    for start in range(0, row_count, _ROWS_AT_A_TIME):
        rows = (slice(start, min(start + _ROWS_AT_A_TIME, row_count)),)
        if not np.array_equal(head.read(rows).astype(np.float32), embedding.read(rows).astype(np.float32)):
            return True
    return False
