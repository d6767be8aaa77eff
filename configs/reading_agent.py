"""SmolLM2-135M learns to write a search query, and to answer XQuAD's question from the sentence that it finds.

    pip install -e '.[openai]'
    python launch/train.py --config=configs/reading_agent.py

envs/dataset/reading.py prepares the data and credits its authors.
"""

import collections
import dataclasses
import functools
import math
import re
from collections.abc import Callable

from ml_collections import ConfigDict
from ml_collections.config_dict import FieldReference

from pcsd_jax.configs import reading
from pcsd_jax.envs.agent import AgentEnvironment, Endpoint
from pcsd_jax.envs.dataset.reading import Reading
from pcsd_jax.envs.protocol import Task
from pcsd_jax.envs.search_qa import exact_match


def solve(row: dict, endpoint: Endpoint, teaches_query: bool = True) -> dict:
    """The teacher of the query reads the question, since no student could know the answer before it has searched."""
    from openai import OpenAI

    with OpenAI(base_url=endpoint.base_url, api_key=endpoint.api_key) as client:

        def ask(text: str, privileged: str | None = None) -> str:
            reply = client.chat.completions.create(
                model=endpoint.model,
                messages=[{"role": "user", "content": text}],
                extra_body={"privileged": privileged},
            )
            return reply.choices[0].message.content or ""

        question = f"Question: {row['question']}"
        hint = row["question"] if teaches_query else None  # None leaves the row's text, which is the answer.
        passage = search_in(row["library"])(ask(f"{question}\nWrite a short search query for this question.", hint))
        answer = ask(f"{passage}\n\n{question}\nAnswer in a few words.")
    return {"reward": exact_match(answer, row["answer"]), "found": passage == row["passage"]}


solve_with_the_answer_on_both_calls = functools.partial(solve, teaches_query=False)


@functools.cache
def search_in(data_dir: str) -> Callable[[str], str]:
    """Returns a search for the sentence that shares the rarest words with a query."""

    def words(text: str) -> set[str]:
        return set(re.findall(r"\w+", text.lower()))

    data = _questions(data_dir)
    passages = {x: words(x) for x in sorted({row["passage"] for s in ("train", "valid") for _, row in data.rows(s)})}
    counts = collections.Counter(word for own in passages.values() for word in own)

    def search(query: str) -> str:
        rarity = {word: math.log(len(passages) / counts[word]) for word in sorted(words(query)) if word in counts}
        return max(passages, key=lambda passage: sum(x for word, x in rarity.items() if word in passages[passage]))

    return search


def _questions(data_dir: str, privileged: str = "") -> Reading:
    return Reading(data_dir, reading.get_config().env.reward, "{question}", privileged)


class SearchAndAnswer(AgentEnvironment):
    """XQuAD's questions. Each row also says where the agent finds the sentences to search."""

    def __init__(self, agent: str, data_dir: str, privileged: str) -> None:
        super().__init__(agent, _questions(data_dir, privileged))
        self._data_dir = data_dir

    def tasks(self, split: str) -> list[Task]:
        return [dataclasses.replace(x, data=x.data | {"library": self._data_dir}) for x in super().tasks(split)]


def get_config() -> ConfigDict:
    config = reading.get_config()
    with config.unlocked():
        for field in ("prompt", "reward", "reward_weights", "won_by", "won_at"):
            del config.env[field]
        config.env.agent = FieldReference(f"{__name__}:solve", object)
    config.env.update(name=f"{__name__}:SearchAndAnswer", max_turns=2)
    return config
