"""A run's checkpoint as a Hugging Face folder."""

import contextlib
import shutil
from collections.abc import Iterator
from pathlib import Path

import filelock
import jax
import jax.numpy as jnp
import numpy as np
import safetensors
from flax.traverse_util import flatten_dict, unflatten_dict

from pcsd_jax.errors import UserError
from pcsd_jax.hardware.layout import Layout
from pcsd_jax.hardware.weight_roles import role_of
from pcsd_jax.inference.export_settings import write_settings
from pcsd_jax.model.folder import find_folder, read_config, read_spec
from pcsd_jax.model.saving import copy_tokenizer, save_model
from pcsd_jax.model.weights import TensorFiles, param_shapes, random_adapters
from pcsd_jax.paths import user_path
from pcsd_jax.runs.checkpoints import Checkpoints
from pcsd_jax.runs.workdir import Workdir


def export(workdir: Workdir, out: str, update: int | None = None, dtype: str = "float32", base: str = "") -> int:
    """Writes the folder whole or not at all, and returns the update. `base` is where the first model is now."""
    target = user_path(out).resolve()
    if "://" in out or target.is_file() or any(target.glob("*")):
        raise UserError(f"{out} is not a new or empty folder on this machine. Give one as --out.")
    model, checkpoints = workdir.config().model, Checkpoints(workdir)
    try:
        source, spec = find_folder(base or model.path), read_spec(base or model.path)
    except UserError as error:  # The run may have been trained on another machine.
        raise UserError(f"{error} For an export, --base takes the place of model.path.") from error
    tensors, layout = TensorFiles(source, spec), Layout(jax.local_devices(backend="cpu")[:1])
    workdir.check_base(tensors.fingerprint(), source, "--base")

    shapes = layout.sharded_shapes(param_shapes(spec))
    if model.lora_rank:
        adapters = jax.eval_shape(lambda: random_adapters(spec, model.lora_rank, jax.random.key(0)))
        update, trained = checkpoints.weights({"lora": layout.sharded_shapes(adapters)}, update)
        params = merged(tensors, shapes, trained["lora"], model.lora_alpha / model.lora_rank, dtype)
    else:
        update, trained = checkpoints.weights({"params": shapes}, update)
        params = jax.tree.map(lambda x: np.asarray(x, jnp.dtype(dtype)), trained["params"])

    try:
        with _unfinished(target) as folder:
            save_model(folder, read_config(source), params, tensors.spare)
            copy_tokenizer(source, folder)
            write_settings(folder, workdir)
    except (OSError, safetensors.SafetensorError) as error:
        raise UserError(f"Cannot write {target}: {error}. Make room there, or give another --out.") from error
    return update


@contextlib.contextmanager
def _unfinished(target: Path) -> Iterator[Path]:
    """A folder that becomes `target` at the end. What kill -9 leaves is visible, and the next export clears it."""
    scratch = target.with_name(f"{target.name}.unfinished-export")
    scratch.mkdir(parents=True, exist_ok=True)
    try:
        lock = filelock.FileLock(scratch / "lock").acquire(blocking=False)
    except filelock.Timeout as error:
        raise UserError(f"Another export is writing {target}. Wait for it, or give another --out.") from error
    with lock:
        try:
            shutil.rmtree(scratch / "model", ignore_errors=True)
            yield scratch / "model"
            (scratch / "model").replace(target)
        finally:
            shutil.rmtree(scratch, ignore_errors=True)


def merged(tensors: TensorFiles, shapes: dict, adapters: dict, scale: float, dtype: str) -> dict:
    """W + scale · B A in float32, then rounded. One weight at a time, so that the model is in memory only once."""
    weights, factors = {}, flatten_dict(adapters)
    for path, shape in flatten_dict(shapes).items():
        weight = np.asarray(flatten_dict(tensors.load(unflatten_dict({path: shape})))[path])
        if role_of(path).lora:
            a, b = (np.asarray(factors[*path[:-1], name]) for name in "ab")
            weight = weight + scale * b @ a
        weights[path] = np.asarray(weight, jnp.dtype(dtype))
    return unflatten_dict(weights)
