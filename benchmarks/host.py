"""The trainer's CPU seconds in one ALFWorld update of the paper's size, with every device program stubbed.

    python benchmarks/host.py
    PYTHONPATH=OTHER_CHECKOUT python benchmarks/host.py

The real loop plays real games with a real tokenizer. Replies are made up, and the games take a random admissible
action for each. The time of the stubs and of the actors is not counted. Two checkouts did the same work if the
digests of what they gave the devices agree.
"""

import argparse
import collections
import contextlib
import dataclasses
import json
import tempfile
import time
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np

from pcsd_jax.envs.alfworld import AlfWorld
from pcsd_jax.envs.protocol import Game, Observation, Task

MAX_RESPONSE, SYNC_TOKENS = 512, 8


class RandomWalks(AlfWorld):
    def open(self, task: Task) -> Game:
        return RandomWalk(super().open(task))


@dataclasses.dataclass
class RandomWalk:
    game: Game

    def reset(self) -> Observation:
        self.seen = self.game.reset()
        return self.seen

    def step(self, action: str) -> Observation:
        choices = self.seen.admissible
        self.seen = self.game.step(choices[zlib.crc32(action.encode()) % len(choices)])
        return self.seen

    def close(self) -> None:
        self.game.close()


class Stubs:
    """Stands in for the devices. Decoding gives one of `replies`, and every other program gives zeros."""

    def __init__(self, replies: list[np.ndarray]) -> None:
        self.digests: dict[str, int] = collections.defaultdict(int)
        self._replies = np.full((len(replies), MAX_RESPONSE + SYNC_TOKENS + 1), -1, np.int32)
        for row, ids in zip(self._replies, replies, strict=True):
            row[: len(ids)] = ids
        self._own_seconds = 0.0

    def host_seconds(self) -> float:
        return time.process_time() - self._own_seconds

    def compile(self, lowered: Any) -> Callable[..., Any]:
        import jax

        zeros = jax.tree.map(lambda x: jax.device_put(np.zeros(x.shape, x.dtype), x.sharding), lowered.out_info)

        def program(*arguments: Any) -> Any:
            start = time.thread_time()
            inputs = dict(_named_tuples(arguments))
            for name in inputs.keys() & {"Copy", "Prefill", "Decode", "Pages", "Responses"}:
                for array in jax.tree.leaves(inputs[name]):
                    self.digests[name] = zlib.crc32(np.ascontiguousarray(array), self.digests[name])
            result = zeros
            if "Decode" in inputs:
                result = zeros[0], zeros[1]._replace(**jax.device_put(self._decode(inputs["Decode"])))
            self._own_seconds += time.thread_time() - start
            return result

        return program

    def _decode(self, work: Any) -> dict[str, np.ndarray]:
        places = MAX_RESPONSE - work.budget[:, None] + np.arange(SYNC_TOKENS + 1)
        ids = self._replies[work.key[:, :1] % len(self._replies), places]
        return {"ids": ids[:, :-1], "ended": ids[:, -1] < 0}


def _named_tuples(values: tuple) -> Iterator[tuple[str, tuple]]:
    for value in values:
        if isinstance(value, tuple):
            yield type(value).__name__, value
            yield from _named_tuples(value)


def write_model(folder: Path, tokenizer: str) -> list[np.ndarray]:
    """Writes a model that is too small to matter, and returns replies of 130 tokens on average."""
    import jax
    from measuring import response_lengths

    from pcsd_jax.model.chat import Chat
    from pcsd_jax.model.folder import TOKENIZER_FILES, copy_tokenizer, find_folder
    from pcsd_jax.model.spec import ModelSpec
    from pcsd_jax.model.weights import hf_config, param_shapes, save_model

    source = find_folder(tokenizer, TOKENIZER_FILES)
    chat = Chat(source)
    spec = ModelSpec("qwen2", 2, 16, 16, 2, 1, 8, vocab=chat.size)
    save_model(folder, hf_config(spec), jax.tree.map(lambda x: np.zeros(x.shape, np.float32), param_shapes(spec)))
    copy_tokenizer(source, folder)
    words, dice = ["I", "should", "look", "for", "the", "cup", "and", "then", "open", "it"], np.random.RandomState(0)
    return [
        chat.reply_ids(f"<think>{' '.join(dice.choice(words, length - 22))}</think><action>go to {number}</action>")
        for number, length in enumerate(response_lengths(1000, 130, MAX_RESPONSE).clip(min=23))
    ]


@contextlib.contextmanager
def stubbed(stubs: Stubs) -> Iterator[None]:
    """Also schedules prefills as for an accelerator, and makes the run's clock count the host's CPU time."""
    from pcsd_jax.sampling.sampler import Program, SamplerShape  # Older checkouts have both here too.

    create = Program.__init__

    def create_stub(program: Program, function: Any, *options: Any) -> None:
        def lower(*arguments: Any) -> Any:
            return mock.Mock(compile=lambda *_: stubs.compile(function.lower(*arguments)))

        create(program, mock.Mock(lower=lower), *options)

    with (
        mock.patch.object(Program, "__init__", create_stub),
        mock.patch.object(SamplerShape, "prefill_sizes", lambda *_: (1024, 256)),
        mock.patch.object(SamplerShape, "decode_widths", lambda shape, *_: (shape.slots,)),
        mock.patch.object(time, "perf_counter", stubs.host_seconds),
    ):
        yield


def main() -> None:
    from measuring import SMALL_MODEL

    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--tokenizer", default=SMALL_MODEL, help="a Hugging Face name or folder")
    parser.add_argument("--turns", type=int, default=45, help="of each of the 128 episodes")
    flags = parser.parse_args()

    import jax

    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_num_cpu_devices", 1)
    import pcsd_jax.configs.alfworld
    from pcsd_jax.settings import load_config
    from pcsd_jax.training.loop import train

    with tempfile.TemporaryDirectory() as scratch:
        model = Path(scratch) / "model"
        stubs = Stubs(write_model(model, flags.tokenizer))
        fields = {"model.path": str(model), "env.name": f"{__file__}:RandomWalks", "env.max_turns": flags.turns}
        fields |= {"env.actors": 1, "rollout.slots": 128, "train.micro_tokens": 8192}
        fields |= {"train.updates": 1, "eval.episodes": 1}
        with stubbed(stubs):
            row = train(load_config(pcsd_jax.configs.alfworld.__file__, fields), f"{scratch}/run")[-1]
    seconds = {phase: round(row[f"time/{phase}"], 2) for phase in ("rollout", "scoring", "optimising")}
    sizes = {name: round(row[f"train/{name}"], 1) for name in ("turns", "prompt_tokens", "response_tokens")}
    digests = dict(sorted(stubs.digests.items()))
    seconds["total"] = round(sum(seconds.values()), 2)
    print(json.dumps({"checkout": str(Path(pcsd_jax.__file__).parents[1]), "cpu_seconds": seconds, **sizes, **digests}))


if __name__ == "__main__":
    main()
