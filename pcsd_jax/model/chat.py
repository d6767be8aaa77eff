"""Text to ids and back, through the checkpoint's tokenizer and chat template."""

import os
import re
from pathlib import Path

import numpy as np

from pcsd_jax.errors import UserError, gist
from pcsd_jax.model.folder import read_json


class Chat:
    def __init__(self, folder: Path) -> None:
        os.environ.setdefault("TRANSFORMERS_NO_ADVISORY_WARNINGS", "1")  # it would regret PyTorch's absence
        from transformers import AutoTokenizer

        if not (folder / "tokenizer.json").is_file() and not (folder / "vocab.json").is_file():
            raise UserError(f"The model folder {folder} has no tokenizer.json. Copy the model again, whole.")
        try:
            tokenizer = AutoTokenizer.from_pretrained(folder)
        except Exception as error:  # the tokenizers library raises bare Exceptions
            raise UserError(f"Cannot load the tokenizer in {folder}: {error}. Copy the model again.") from error
        if not tokenizer.chat_template:
            raise UserError(f"The model in {folder} has no chat template. Use an instruction-tuned model.")
        # Every prompt is one user message, so the template is rendered once, around a marker.
        message = [{"role": "user", "content": "\0"}]
        try:
            frame = tokenizer.apply_chat_template(
                message, tokenize=False, add_generation_prompt=True, enable_thinking=False
            )
            self._before, self._after = str(frame).split("\0")
        except Exception as error:  # a template can raise anything
            raise UserError(
                f"The chat template in {folder} does not show a lone user message once ({gist(error)}). Mend it."
            ) from error
        self._backend = tokenizer.backend_tokenizer
        self._backend.no_truncation()
        self._backend.no_padding()
        controls = [token.content for token in tokenizer.added_tokens_decoder.values() if token.special]
        self._control = re.compile("|".join(map(re.escape, controls)) or "(?!)")

        self.size = len(tokenizer)
        self.think_in_prompt = "</think>" in self._after
        self.end_ids = _end_ids(folder, tokenizer.eos_token_id)

    def prompt(self, message: str) -> np.ndarray:
        """The ids of one user message, up to where the reply begins."""
        return self._ids(self._before + self._as_text(message.strip()) + self._after)

    def prefix(self, context: str) -> np.ndarray:
        """The ids of what the teacher reads before the student's prompt."""
        return self._ids(self._as_text(context.strip()) + "\n\n" if context.strip() else "")

    def text(self, ids: np.ndarray, controls: bool = False) -> str:
        return self._backend.decode(ids.tolist(), skip_special_tokens=not controls)

    def pieces(self, ids: np.ndarray) -> list[str]:
        """Each token's text. A character that spans tokens goes to the last of them."""
        from tokenizers.decoders import DecodeStream

        stream, pieces = DecodeStream(skip_special_tokens=False), []
        for token in ids.tolist():
            try:
                pieces.append(stream.step(self._backend, token) or "")
            except Exception:  # with byte fallback, a stray byte can spoil text that was already given out
                stream = DecodeStream(skip_special_tokens=False)
                pieces.append(self._backend.decode([token], skip_special_tokens=False))
        return pieces

    def _ids(self, text: str) -> np.ndarray:
        return np.array(self._backend.encode(text, add_special_tokens=False).ids, np.int32)

    def _as_text(self, text: str) -> str:
        """Breaks up spelt-out control tokens, so that no action or page can end the user's turn."""
        return self._control.sub(lambda match: f"{match[0][0]} {match[0][1:]}", text)


def _end_ids(folder: Path, tokenizer_end: int | None) -> tuple[int, ...]:
    name = "generation_config.json" if (folder / "generation_config.json").is_file() else "config.json"
    listed = read_json(folder, name).get("eos_token_id")
    ids = {*(listed if isinstance(listed, list) else [listed]), tokenizer_end}
    if ids == {None}:
        raise UserError(f"The model in {folder} names no end token. Add eos_token_id to its {name}.")
    return tuple(sorted(token for token in ids if token is not None))
