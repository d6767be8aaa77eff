"""Does a run, with its actors, stay the same size over many updates?

python benchmarks/training_soak.py [--updates=200] [--config.a.b=VALUE ...]
"""

import argparse
import json
import os
import re
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

import psutil

ROOT = Path(__file__).resolve().parents[1]


def measure(run: psutil.Process, temp_dir: Path) -> dict[str, float]:
    processes = [run, *run.children(recursive=True)]
    return {
        "memory_mb": round(sum(process.memory_info().rss for process in processes) / 1e6),
        "open_files": sum(process.num_fds() for process in processes),
        "temp_bytes": sum(path.stat().st_size for path in temp_dir.rglob("*") if path.is_file()),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0], allow_abbrev=False)
    parser.add_argument("--updates", type=int, default=200)
    flags, rest = parser.parse_known_args()
    if flags.updates < 10:
        parser.error("--updates must be at least 10")
    samples = []
    with tempfile.TemporaryDirectory() as workdir, tempfile.TemporaryDirectory() as temp_dir:
        command = [sys.executable, ROOT / "launch/train.py", "--config=quickstart", f"--workdir={workdir}", *rest]
        command.append(f"--config.train.updates={flags.updates + 1}")  # so that it is alive at the last sample
        with psutil.Popen(command, env=os.environ | {"TMPDIR": temp_dir}, stdout=subprocess.PIPE, text=True) as run:
            for line in run.stdout:
                if (logged := re.match(r"update (\d+)/", line)) and 0 < int(logged[1]) <= flags.updates:
                    samples.append(measure(run, Path(temp_dir)))
    if run.returncode:
        sys.exit(run.returncode)
    # Medians, since a checkpoint that is being written holds memory and files for a moment.
    tenths = [samples[len(samples) * tenth // 10 : len(samples) * (tenth + 1) // 10] for tenth in range(10)]
    medians = [{name: statistics.median(x[name] for x in tenth) for name in samples[0]} for tenth in tenths]
    for tenth, median in enumerate(medians, 1):
        print(f"up to update {len(samples) * tenth // 10}: {median}")
    early, last = medians[1], medians[-1]  # the first updates compile
    print(json.dumps({"memory_ratio": round(last["memory_mb"] / early["memory_mb"], 3), "early": early, "last": last}))


if __name__ == "__main__":
    main()
