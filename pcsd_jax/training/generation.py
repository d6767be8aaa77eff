"""Lets a method have the policy write text during an update."""

import collections
import functools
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
from pcsd_jax.sampling.sampler import Request
from pcsd_jax.training.plan import Plan


class Writer:
    """Provides `Update.generate`. It compiles nothing, and takes no memory, until a method asks for text."""

    def __init__(self, plan: Plan, chat: Chat, stop: pod.StopRequest) -> None:
        self.plan, self.chat, self.stop = plan, chat, stop
        # Each pair of limits has a sampler of its own, which is kept for its compiled programs.
        self._sampler = functools.cache(lambda *limits: plan.sampler(plan.model(chat.size), chat.end_ids, *limits))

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
            replies: dict[int, str] = {}
            with self._sampler(max_prompt_tokens, max_tokens).open(policy, temperature) as stream:
                for request in requests:
                    stream.submit(request)
                while len(replies) < len(requests) and not self.stop.requested:
                    stream.launch()
                    replies |= {response.tag: self.chat.text(response.ids) for response in stream.collect()}
            self.stop.check()
            everyones = collections.ChainMap(*pod.exchange(replies))
            return [everyones[index] for index in range(len(messages))]

        return generate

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
