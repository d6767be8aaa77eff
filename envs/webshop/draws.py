"""Random draws made by hashing, so that no process, machine or Python version can change them."""

import hashlib


def uniform(*key: object) -> float:
    """A number in [0, 1) that depends on `key` alone. Sorting by it shuffles."""
    digest = hashlib.sha256("\0".join(map(str, key)).encode(errors="surrogatepass")).digest()
    return int.from_bytes(digest[:6], "big") / 2**48
