"""Checks that the hosts of a pod are about to train the same run."""

import secrets
from collections.abc import Mapping

import jax
from ml_collections import ConfigDict

from pcsd_jax.errors import UserError
from pcsd_jax.hardware import pod
from pcsd_jax.runs.folder import Workdir
from pcsd_jax.settings import differing_keys, flatten

MAY_DIFFER_BETWEEN_HOSTS = ("env.data_dir", "env.actors")


def check_hosts_agree(workdir: Workdir, config: ConfigDict, fingerprints: Mapping[str, str]) -> None:
    """All hosts must share the workdir, and have the same settings and inputs. All must call this together."""
    if jax.process_count() == 1:
        return
    _check_folder_is_shared(workdir)
    settings = {name: value for name, value in flatten(config).items() if name not in MAY_DIFFER_BETWEEN_HOSTS}
    leaders, *others = pod.exchange((settings, dict(fingerprints)))
    for host, theirs in enumerate(others, 1):
        if differing := differing_keys([leaders[0], theirs[0]]) + differing_keys([leaders[1], theirs[1]]):
            names = ", ".join(sorted(set(differing)))
            raise UserError(f"Hosts 0 and {host} differ in: {names}. Give all the same command and files.")


def _check_folder_is_shared(workdir: Workdir) -> None:
    """Host 0 writes a file with a random name, and every host looks for it."""
    name = pod.exchange(f".shared-{secrets.token_hex(8)}")[0]
    if pod.is_leader():
        workdir.write(name, b"")
    pod.exchange(None)  # The other hosts wait here until the file is written.
    seen = pod.exchange((workdir.path / name).exists())
    if pod.is_leader():
        (workdir.path / name).unlink()
    if not all(seen):
        raise UserError(
            f"Host {seen.index(False)} does not see what host 0 writes in its workdir. Give all hosts one "
            "--workdir, in a bucket (gs://...) or on a shared disk."
        )
