"""Reading comprehension on the English questions of XQuAD, each with the sentence that holds its answer.

XQuAD is by Artetxe, Ruder and Yogatama (2020). Its English questions are from SQuAD, by Rajpurkar et al. (2016) and
their crowd workers, on passages of Wikipedia. The licence is CC BY-SA 4.0.
"""

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from pcsd_jax.envs.dataset.environment import Dataset
from pcsd_jax.envs.downloads import download
from pcsd_jax.envs.rows import PlacedRows
from pcsd_jax.envs.search_qa import exact_match, normalised
from pcsd_jax.envs.text_files import read_json_object
from pcsd_jax.errors import UserError, cache_folder, user_path

URL = "https://raw.githubusercontent.com/google-deepmind/xquad/7d30520c717524000f0d9d2f9c10a069acd9d285/xquad.en.json"
SHA256 = "e4c57d1c9143aaa1c5d265ba5987a65f4e69528d2a98f29d6e75019b10344f29"
MOST_WORDS = 45  # A question whose sentence is longer is left out.
HELD_OUT_EVERY = 4  # Whole articles are held out, so that validation meets no passage from training.
# A single capital before a full stop is an initial, and the words here are abbreviations.
_SENTENCE_GAP = re.compile(
    r"""(?<!\b[A-Z]\.)(?<!\b(?:St|Dr|Mr|No|vs)\.)(?:(?<=[.!?])|(?<=[.!?]["”)]))\s+(?=["“(]?[A-Z])"""
)


class Reading(Dataset):
    """A data set with the columns `passage`, `question` and `answer`."""

    def __init__(
        self, data_dir: str, reward: str | Sequence[str], prompt: str, privileged: str, **scoring: Any
    ) -> None:
        self._file = user_path(data_dir or cache_folder("reading")) / "xquad.en.json"
        super().__init__(str(self._file), reward, str(self._file), prompt, privileged, **scoring)

    def split_as_in(self, trained: Mapping[str, Any], is_old: bool) -> None:
        """The same articles are held out in every run."""

    def is_training_data(self, split: str) -> bool:
        return False

    def rows(self, split: str) -> PlacedRows:
        if not self._file.exists():
            download(URL, self._file, SHA256)
        try:
            yield from _questions(self._file, held_out=split == "valid")
        except (AttributeError, LookupError, TypeError) as error:
            raise UserError(f"{self._file} is not XQuAD's file ({error!r}). Delete it to download it again.") from error


def correct(completions: list, answer: list[str], log_metric: Callable[[str, float], None], **_: Any) -> list[float]:
    """Exact match. A model can gain at that by brevity alone, so how often it says the answer at all is logged too."""
    pairs = [(reply[0]["content"], right) for reply, right in zip(completions, answer, strict=True)]
    contained = [f" {normalised(right)} " in f" {normalised(reply)} " for reply, right in pairs]
    log_metric("contains_answer", sum(contained) / len(contained))
    return [exact_match(reply, right) for reply, right in pairs]


def _questions(file: Path, held_out: bool) -> Iterator[tuple[str, dict[str, Any]]]:
    for number, article in enumerate(read_json_object(file, "XQuAD file")["data"], 1):
        if (number % HELD_OUT_EVERY == 0) != held_out:
            continue
        for paragraph in article["paragraphs"]:
            for item in paragraph["qas"]:
                answer, start = item["answers"][0]["text"], item["answers"][0]["answer_start"]
                passage = _sentences_around(paragraph["context"], start, start + len(answer))
                if len(passage.split()) <= MOST_WORDS:
                    row = {"passage": passage, "question": item["question"].strip(), "answer": answer}
                    yield f"{file}, question {item['id']}", row


def _sentences_around(text: str, start: int, end: int) -> str:
    gaps = list(_SENTENCE_GAP.finditer(text))
    first = max((gap.end() for gap in gaps if gap.end() <= start), default=0)
    last = min((gap.start() for gap in gaps if gap.start() >= end), default=len(text))
    return text[first:last].strip()
