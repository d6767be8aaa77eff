"""Tiny models whose tokenizers keep any text, with chat templates in the forms that real checkpoints have."""

import contextlib
import dataclasses
import json

import numpy as np
import tokenizers
from tiny import noisy_params, tiny_spec

from pcsd_jax.model.weights import hf_config, save_model
from pcsd_jax.sampling.work import Response, Statistics

# ChatML with Qwen2.5's markup for tools, and with sentences of our own.
TOOL_TEMPLATE = """\
{%- set has_system = messages[0].role == 'system' %}
{{- '<|im_start|>system\\n' + (messages[0].content if has_system else 'Be of use.') }}
{%- if tools %}
    {{- '\\n\\n# Tools\\n\\n<tools>' }}
    {%- for tool in tools %}{{ '\\n' }}{{ tool | tojson }}{% endfor %}
    {{- '\\n</tools>\\n\\nCall one so:\\n<tool_call>\\n{"name": ..., "arguments": {...}}\\n</tool_call>' }}
{%- endif %}
{{- '<|im_end|>\\n' }}
{%- for message in messages[1 if has_system else 0:] %}
    {%- if message.role == 'tool' %}
        {{- '<|im_start|>user\\n<tool_response>\\n' + message.content + '\\n</tool_response>' }}
    {%- else %}
        {{- '<|im_start|>' + message.role + '\\n' + (message.content or '') }}
    {%- endif %}
    {%- for call in message.tool_calls or [] %}
        {{- '<tool_call>\\n' }}{{ call.function | tojson }}{{ '\\n</tool_call>' }}
    {%- endfor %}
    {{- '<|im_end|>\\n' }}
{%- endfor %}
{%- if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}{% endif %}"""


def chatml(content="m.content", after_marker=""):
    return (
        "{% for m in messages %}{{ '<|im_start|>' + m.role + '\\n' + (" + content + ") + '<|im_end|>\\n' }}{% endfor %}"
        "{% if add_generation_prompt %}{{ '<|im_start|>assistant\\n" + after_marker + "' }}{% endif %}"
    )


# Like Qwen3's without thinking: earlier replies lose their reasoning, and the next starts with an empty think block.
FORGETFUL_TEMPLATE = chatml("m.content.split('</think>')[-1]", "<think>\\n\\n</think>\\n\\n")


# Like Qwen3.5's: it thinks unless told not to, trims, and gives the last reply alone a think block.
THINKING_TEMPLATE = """\
{%- for m in messages %}
    {%- set parts = m.content.split('</think>') if m.role == 'assistant' else [m.content] %}
    {%- set reasoning = m.reasoning_content or (parts[0].split('<think>')[-1] if parts[1:] else '') %}
    {%- set block = '<think>\\n' + reasoning | trim + '\\n</think>\\n\\n' %}
    {%- set block = block if m.role == 'assistant' and loop.last else '' %}
    {{- '<|im_start|>' + m.role + '\\n' + block + parts[-1] | trim + '<|im_end|>\\n' }}
{%- endfor %}
{%- if add_generation_prompt %}
    {{- '<|im_start|>assistant\\n<think>\\n' + ('\\n</think>\\n\\n' if enable_thinking is false else '') }}
{%- endif %}"""


def write_chat_model(folder, template=TOOL_TEMPLATE, special=(), eos="<|im_end|>", bos=None, family="llama"):
    """One token for each byte, and one for a blank line, which real tokenizers merge too."""
    alphabet = [*sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet()), "ĊĊ"]
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE({x: i for i, x in enumerate(alphabet)}, [("Ċ", "Ċ")]))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    tokenizer.add_special_tokens(["<|endoftext|>", "<|im_start|>", "<|im_end|>", *special])
    spec = dataclasses.replace(tiny_spec(family), layers=2, vocab=272)
    save_model(folder, hf_config(spec) | {"eos_token_id": tokenizer.token_to_id(eos)}, noisy_params(spec))
    tokenizer.save(str(folder / "tokenizer.json"))
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": eos, "chat_template": template}
    settings |= {"bos_token": bos} if bos else {}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    return folder


def write_llama_model(folder, start="{{ bos_token }}"):
    """As in Llama 3, a start token stands apart, two markers enclose each role, and messages are trimmed."""
    template = start + (
        "{% for m in messages %}{{ '<|role|>' + m.role + '<|says|>\\n\\n' + m.content | trim + '<|over|>' }}"
        "{% endfor %}{% if add_generation_prompt %}{{ '<|role|>assistant<|says|>\\n\\n' }}{% endif %}"
    )
    markers = ["<|start|>", "<|role|>", "<|says|>", "<|over|>"]
    return write_chat_model(folder, template, markers, eos="<|over|>", bos="<|start|>")


class ScriptedSampler:
    """Stands in for a sampler and its stream. `script` maps a prompt's text to the reply's."""

    slots = 2

    def __init__(self, chat, script):
        self.chat, self.script, self.waiting, self.statistics = chat, script, [], Statistics()

    def open(self, variables, temperature):
        return contextlib.nullcontext(self)

    def submit(self, request):
        self.waiting.append(request)

    def launch(self):
        self.launched, self.waiting = self.waiting, []

    def collect(self):
        return [self.respond(request) for request in self.launched]

    def respond(self, request):
        ids = self.chat.reply_ids(self.script(self.chat.text(request.prompt, controls=True)))[: request.max_tokens]
        if request.stop:
            ids = ids[: next(filter(None, (request.stop(ids[:n]) for n in range(1, len(ids)))), None)]
        return Response(request.tag, ids, np.zeros(len(ids), np.float32), np.ones(len(ids), np.float32))
