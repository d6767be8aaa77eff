"""How long does each command take, from its start to its end, on a usual input and on one ten times as large?

    python benchmarks/commands.py [--only=start|others] [--config.env.data_dir=DIR]

The start and `export` are timed on the reading task. The others work on a quickstart run, whose model is so small that
their own costs show. Each runs once beforehand on the usual input, to fill the compilation cache.
"""

import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

from measuring import flag_parser, run_script

from pcsd_jax.errors import UserError

LAUNCH = Path(__file__).resolve().parents[1] / "launch"
MILESTONES = {"Compiled in": "ready", "update 0/": "validated"}


def run(command: str, *flags: object) -> dict[str, float]:
    """Returns the seconds until each of MILESTONES was printed, and until the "end"."""
    arguments, start, seconds, lines = [sys.executable, LAUNCH / f"{command}.py", *map(str, flags)], time.time(), {}, []
    with subprocess.Popen(arguments, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True) as process:
        for line in process.stdout or ():
            lines.append(line)
            seconds |= {name: time.time() - start for text, name in MILESTONES.items() if line.startswith(text)}
    if process.returncode:
        raise UserError(f"{command} failed:\n{''.join(lines[-10:])}")
    return seconds | {"end": time.time() - start}


def time_the_start(scratch: Path, overrides: list[str]) -> None:
    for cache in ("empty", "warm"):
        workdir = scratch / cache
        seconds = run("train", "--config=reading", "--config.train.updates=1", f"--workdir={workdir}", *overrides)
        del seconds["end"]
        rows = map(json.loads, (workdir / "metrics.jsonl").read_text("utf-8").splitlines())
        seconds["all compiling"] = sum(row["time/compile"] for row in rows)
        print(f"train, {cache} cache: {', '.join(f'{name} {x:.1f} s' for name, x in seconds.items())}", flush=True)
    print(f"export of 135M parameters: {run('export', f'--workdir={workdir}', f'--out={scratch}/135M')['end']:.1f} s")


def time_the_others(scratch: Path) -> None:
    trained = scratch / "quickstart"
    run("train", "--config=quickstart", "--config.train.updates=5", f"--workdir={trained}")

    def fresh() -> Path:
        return Path(tempfile.mkdtemp(dir=scratch))

    def evaluate(scale: int) -> list:
        shutil.copytree(trained, scratch / f"evaluated{scale}", dirs_exist_ok=True)
        return [f"--workdir={scratch}/evaluated{scale}", "--split=valid_unseen", f"--repeats={scale}"]

    def report(scale: int) -> list:
        runs = fresh()
        for seed in range(3 * scale):
            config = shutil.copytree(scratch / "evaluated1", runs / f"seed{seed}") / "config.json"
            stored = json.loads(config.read_text("utf-8"))
            stored["config"]["seed"] = seed
            config.write_text(json.dumps(stored), "utf-8")
        return [runs]

    def sft(scale: int) -> list:
        with (chats := fresh() / "chats.jsonl").open("w", encoding="utf-8") as file:
            for n in range(1000 * scale):
                chat = [{"role": "user", "content": f"go to shelf {n}"}, {"role": "assistant", "content": "look"}]
                print(json.dumps({"messages": chat}), file=file)
        fields = {"model.path": "quickstart", "sft.data": chats, "sft.epochs": 1}
        return ["--config=sft", f"--workdir={fresh()}", *(f"--config.{name}={x}" for name, x in fields.items())]

    commands: dict[tuple[str, str], Callable[[int], list]] = {
        ("evaluate", "128 episodes"): evaluate,
        ("view", "128 episodes"): lambda scale: [*(scratch / f"evaluated{scale}").glob("episodes/evaluation-*.gz")],
        ("report", "3 runs"): report,
        ("probe", "16 tasks"): lambda scale: ["--config=quickstart", f"--tasks={16 * scale}"],
        ("sft", "1,000 chats"): sft,
    }
    print(f"export of the quickstart: {run('export', f'--workdir={trained}', f'--out={fresh()}')['end']:.1f} s")
    for (command, usual), flags in commands.items():
        _, once, tenfold = (run(command, *flags(scale))["end"] for scale in (1, 1, 10))
        print(f"| `{command}` | {usual} | {once:.1f} s | {tenfold:.1f} s |", flush=True)


def main() -> None:
    parser = flag_parser(__doc__)
    parser.add_argument("--only", choices=("start", "others"))
    flags, overrides = parser.parse_known_args()
    with tempfile.TemporaryDirectory() as folder:
        os.environ |= {"JAX_COMPILATION_CACHE_DIR": f"{folder}/compiled", "PYTHONUNBUFFERED": "1"}
        if flags.only != "others":
            time_the_start(Path(folder), overrides)
        if flags.only != "start":
            time_the_others(Path(folder))


if __name__ == "__main__":
    run_script(main)
