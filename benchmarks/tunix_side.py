"""Tunix's side of beside_trl.py: its own GRPOLearner, with a config's settings.

It runs in Tunix's environment. Its argument is a JSON file that describes the job, and it prints its figures as JSON.
"""

import os

# Orbax's metrics server is off by default, and Tunix logs nowhere unless it is given logging options.
os.environ.update(HF_HUB_DISABLE_TELEMETRY="1", HF_HUB_OFFLINE="1", JAX_PLATFORMS="cpu", TPU_SKIP_MDS_QUERY="1")

import json
import sys
import time
from pathlib import Path
from typing import Any

import jax
import numpy as np
import optax
import tunix
from measuring import peak_host_bytes
from ml_collections import ConfigDict
from transformers import AutoConfig, AutoTokenizer
from tunix.models.llama3 import model, params

from pcsd_jax.hardware.devices import keep_freed_memory
from pcsd_jax.user_code import import_object

WARM_UPS = 2  # These updates compile the programs. They are not timed, and their learning rate is 0.


def load_model(folder: str, mesh: jax.sharding.Mesh) -> Any:
    sizes = AutoConfig.from_pretrained(folder)
    if sizes.model_type != "llama":
        sys.exit(f"error: Tunix is compared on a Llama, and the model is a {sizes.model_type}.")
    rope_theta = sizes.rope_parameters["rope_theta"]
    model.apply_rope.__defaults__ = (rope_theta,)  # Tunix's Llama does not pass on its config's value.
    config = model.ModelConfig(
        num_layers=sizes.num_hidden_layers,
        vocab_size=sizes.vocab_size,
        embed_dim=sizes.hidden_size,
        hidden_dim=sizes.intermediate_size,
        num_heads=sizes.num_attention_heads,
        head_dim=sizes.head_dim,
        num_kv_heads=sizes.num_key_value_heads,
        rope_theta=rope_theta,
        norm_eps=sizes.rms_norm_eps,
        weight_tying=sizes.tie_word_embeddings,
    )
    return params.create_model_from_safe_tensors(folder, config, mesh, dtype=np.float32)


def same_settings(
    config: ConfigDict, mesh: jax.sharding.Mesh, micro_tasks: int, longest_prompt: int, end_id: int
) -> Any:
    rollout, train = config.rollout, config.train
    rate = optax.join_schedules([lambda _: 0.0, lambda _: train.learning_rate], [WARM_UPS])
    adam = optax.adamw(rate, train.adam_b1, train.adam_b2, train.adam_eps, weight_decay=train.weight_decay)
    return tunix.ClusterConfig(
        role_to_mesh=dict.fromkeys((tunix.Role.ACTOR, tunix.Role.REFERENCE, tunix.Role.ROLLOUT), mesh),
        rollout_engine="vanilla",
        training_config=tunix.RLTrainingConfig(
            actor_optimizer=optax.chain(optax.clip_by_global_norm(train.max_grad_norm), adam),
            eval_every_n_steps=10**6,
            max_steps=WARM_UPS + train.updates + 1,
            mini_batch_size=rollout.tasks,
            train_micro_batch_size=micro_tasks,
            rollout_micro_batch_size=rollout.tasks,
            compute_logps_chunk_size=rollout.max_response_tokens,  # Otherwise the prompts would get logits too.
        ),
        rollout_config=tunix.RolloutConfig(
            max_tokens_to_generate=rollout.max_response_tokens,
            max_prompt_length=longest_prompt,
            kv_cache_size=longest_prompt + rollout.max_response_tokens + 4,
            temperature=rollout.temperature,
            eos_tokens=[end_id],
        ),
    )


def run(
    fields: dict[str, Any], folder: str, rewards: list[str], questions: list[dict], micro_tasks: int
) -> dict[str, Any]:
    """Trains on the questions in their order. An update's time runs from its rewards to the next update's."""
    keep_freed_memory()  # For a fair race, this sets the memory allocator as it is set on our side.
    config, tokenizer = ConfigDict(fields), AutoTokenizer.from_pretrained(folder)
    tokenizer.pad_token = "<|endoftext|>"  # Tunix masks every padding token, and SmolLM2's also ends a message.
    prompts = [
        tokenizer.apply_chat_template(x["prompt"], tokenize=False, add_generation_prompt=True) for x in questions
    ]
    numbers = np.arange(len(questions)).reshape(-1, config.rollout.tasks)
    batches = [{"prompts": np.array(prompts)[own], "number": own} for own in numbers]
    marks, lengths, compiling = [], [], []

    def note_compiling(event: str, seconds: float, **_: Any) -> None:
        if event == "/jax/core/compile/backend_compile_duration":
            compiling.append(seconds)

    def reward(prompts: Any, completions: list[str], number: np.ndarray, **_: Any) -> list[float]:
        marks.append(time.perf_counter() - sum(compiling))
        lengths.append([len(tokenizer.encode(text, add_special_tokens=False)) for text in completions])
        columns = {name: [questions[index][name] for index in number] for name in questions[0] if name != "prompt"}
        replies = [[{"role": "assistant", "content": text}] for text in completions]
        scores = [import_object(path)(completions=replies, log_metric=lambda *_: None, **columns) for path in rewards]
        return np.sum(scores, axis=0).tolist()

    jax.monitoring.register_event_duration_secs_listener(note_compiling)
    mesh = jax.make_mesh((1, 1), ("fsdp", "tp"), axis_types=(jax.sharding.AxisType.Auto,) * 2)
    longest = max(len(ids) for ids in tokenizer(prompts).input_ids)
    settings = same_settings(config, mesh, micro_tasks, longest + -longest % 8, tokenizer.eos_token_id)
    actor = load_model(folder, mesh)
    engine = tunix.RLEngine(actor=actor, reference=actor, tokenizer=tokenizer, cluster_config=settings)
    algorithm = tunix.GRPOConfig(
        num_generations=config.rollout.group_size, beta=0.0, epsilon=config.loss.clip, loss_agg_mode="token-mean"
    )
    with mesh:
        tunix.GRPOLearner(engine, algorithm, reward_fns=[reward]).train(batches[-1:] * WARM_UPS + batches + batches[:1])
    return {
        "seconds": np.diff(marks[WARM_UPS:]).tolist(),
        "compile_seconds": sum(compiling),
        "reply_tokens": np.mean(lengths[WARM_UPS:-1]),  # These are the texts tokenised again, without their ends.
        "peak_bytes": peak_host_bytes(),
    }


if __name__ == "__main__":
    print(json.dumps(run(**json.loads(Path(sys.argv[1]).read_text("utf-8")))))
