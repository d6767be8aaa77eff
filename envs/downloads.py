"""Downloads data files, so that a file either arrives whole or is not written."""

import hashlib
from pathlib import Path

from tqdm import tqdm

from pcsd_jax.errors import UserError, gist
from pcsd_jax.files import staged

_SILENCE_SECONDS = 60


def download(url: str, destination: Path, sha256: str | None = None) -> None:
    """Saves `url` as the file `destination`, which is untouched unless every byte arrived and `sha256` matches."""
    import httpx  # Actors never download, so they are spared the import.

    try:
        with (
            staged(destination) as draft,
            httpx.stream("GET", url, follow_redirects=True, timeout=_SILENCE_SECONDS) as response,
        ):
            size = int(response.raise_for_status().headers.get("Content-Length", 0))
            with draft.open("wb") as file, tqdm(desc=draft.name, total=size, unit="B", unit_scale=True) as bar:
                for chunk in response.iter_bytes():
                    bar.update(file.write(chunk))
            if sha256:
                _check_digest(draft, sha256)
    except (OSError, ValueError, httpx.HTTPError) as error:
        raise UserError(
            f"Cannot download {url} to {destination}: {gist(error)}. Check the network and the disk, then retry."
        ) from error


def hub_file(dataset: str, revision: str, name: str, sha256: str) -> Path:
    """Fetches a file of a Hugging Face data set into the hub's cache, unless it is there, and returns its path."""
    import huggingface_hub

    try:
        path = Path(huggingface_hub.hf_hub_download(dataset, name, repo_type="dataset", revision=revision))
        _check_digest(path, sha256)
    except Exception as error:  # The errors of the hub's client and of its transports share no base class.
        raise UserError(
            f"Cannot download {name} from the Hugging Face data set {dataset}: {gist(error.__cause__ or error)}. "
            "Check the network and the disk, then retry."
        ) from error
    return path


def _check_digest(path: Path, expected: str) -> None:
    """Deletes a wrong file, so that the next try does not find it in a cache."""
    with path.open("rb") as file:
        found = hashlib.file_digest(file, "sha256").hexdigest()
    if found != expected:
        path.resolve().unlink()
        raise ValueError(f"its SHA-256 is {found}, not the published {expected}")
