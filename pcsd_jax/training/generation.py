"""Lets a method have the policy write text during an update."""

import collections
import dataclasses
import itertools
from collections.abc import Sequence

import jax
import numpy as np

from pcsd_jax.errors import UserError
from pcsd_jax.hardware import pod
from pcsd_jax.model.chat import Chat
from pcsd_jax.model.logprobs import Variables
from pcsd_jax.objective.methods import Generate
from pcsd_jax.rollout.task_source import GENERATION
from pcsd_jax.sampling.sampler import Request, Sampler
from pcsd_jax.training.plan import Plan


@dataclasses.dataclass(frozen=True, eq=False)
class Writer:
    """Provides `Update.generate`. It compiles nothing, and takes no memory, until a method asks for text."""

    plan: Plan
    chat: Chat
    stop: pod.StopRequest
    _samplers: dict[tuple[int, int], Sampler] = dataclasses.field(default_factory=dict, init=False)

    def for_update(self, policy: Variables, update: int) -> Generate:
        """A reply's randomness comes from the seed, the update, the number of the call and the message's index."""
        calls = itertools.count()

        def generate(
            messages: Sequence[str], *, max_prompt_tokens: int, max_tokens: int, temperature: float = 1.0
        ) -> list[str]:
            self._check(messages, max_prompt_tokens, max_tokens, temperature)
            seed = GENERATION, self.plan.config.seed, update, next(calls)
            if not messages:
                return []
            # Each host of a pod writes its share of the replies, and then all hosts exchange them.
            requests = [
                Request(index, self._prompt(messages[index], max_prompt_tokens), (*seed, index), max_tokens)
                for index in range(jax.process_index(), len(messages), jax.process_count())
            ]
            replies = self._write(self._sampler(max_prompt_tokens, max_tokens), policy, requests, temperature)
            self.stop.check()
            everyones = collections.ChainMap(*pod.exchange(replies))
            return [everyones[index] for index in range(len(messages))]

        return generate

    def _sampler(self, max_prompt_tokens: int, max_tokens: int) -> Sampler:
        """Each pair of limits has a sampler of its own, which is kept for its compiled programs."""
        limits = max_prompt_tokens, max_tokens
        if limits not in self._samplers:
            self._samplers[limits] = self.plan.sampler(self.plan.model(self.chat.size), self.chat.end_ids, *limits)
        return self._samplers[limits]

    def _write(self, sampler: Sampler, policy: Variables, requests: Sequence[Request], temperature: float) -> dict:
        replies: dict[int, str] = {}
        with sampler.open(policy, temperature) as stream:
            for request in requests:
                stream.submit(request)
            while len(replies) < len(requests) and not self.stop.requested:
                stream.launch()
                replies |= {response.tag: self.chat.text(response.ids) for response in stream.collect()}
        return replies

    def _prompt(self, message: str, max_tokens: int) -> np.ndarray:
        """A message that is too long loses its beginning. The chat template round it stays whole."""
        ids = self.chat.prompt(message)
        if len(ids) <= max_tokens:
            return ids
        # The template's opening ends where this prompt first differs from an empty one.
        empty = self.chat.prompt("")
        opening = int(np.argmax(ids[: len(empty)] != empty))
        return np.concatenate([ids[:opening], ids[len(ids) - (max_tokens - opening) :]])

    def _check(self, messages: Sequence[str], max_prompt_tokens: int, max_tokens: int, temperature: float) -> None:
        name, template = self.plan.config.method, len(self.chat.prompt(""))
        if not isinstance(messages, list | tuple) or not all(isinstance(message, str) for message in messages):
            raise UserError(f"{name} called generate with {messages!r:.80}. Give it a list of strings.")
        if max_prompt_tokens <= template or max_tokens < 1 or not temperature >= 0:
            raise UserError(
                f"{name} called generate with impossible limits. Make max_prompt_tokens more than the chat template's "
                f"{template} tokens, max_tokens at least 1, and temperature 0 or more."
            )
