"""Every config field, with its default, its description, its rule, and whether it may change when a run resumes.

The defaults are the paper's recipe, without a model or an environment. To add a field, add one line here and run
`make docs`. Stored runs lack the new field and take its default, so the default must keep their behaviour.
"""
# ruff: noqa: E501 - the fields are a table, with one line for each

from ml_collections import ConfigDict
from ml_collections.config_dict import FieldReference, placeholder

from pcsd_jax.configs import ABOVE_ONE, BELOW_ONE, FRACTION, NAMES, NOT_NEGATIVE, POSITIVE, SEED, Field, one_of


def fields() -> list[Field]:
    """Makes a new list at each call, because configs that shared a reference would share its value."""
    return [
        Field("seed", 0, "Decides the order of tasks, the sampled tokens and the mini-batches.", SEED),
        Field("method", FieldReference("pcsd", object), "A built-in method's name, or your own as `file.py:name`."),
        Field("advantage", FieldReference("episode", object), "`episode`, `dr_grpo`, `turn`, `gigpo`, or your own as `file.py:name`."),
        Field("teacher", "frozen", "`frozen` is the initial model, `live` the policy at an update's start, `ema` its moving average.", one_of("frozen", "live", "ema")),
        Field("teacher_path", "", "Another model with the same tokenizer, as the frozen teacher."),
        Field("teacher_decay", 0.99, "The share of its weights that the `ema` teacher keeps in each update.", FRACTION),
        Field("teacher_place", "before_template", "Where the teacher's text goes: `before_template`, `in_message`, `before_reply`, or as its own reply in an `earlier_turn`.", one_of("before_template", "in_message", "before_reply", "earlier_turn")),
        Field("start_from", "", "Another run's trained weights to start with: `RUN`, `RUN/checkpoints/N` or `RUN/checkpoints/best`."),
        Field("parallel", "fsdp", "`fsdp` shards the weights and the optimiser's state; `pmap` copies them to each device.", one_of("pmap", "fsdp"), free_on_resume=True),
        # The model.
        Field("model.path", "", "A Hugging Face name or folder."),
        Field("model.dtype", "auto", "The precision of the computation. `auto` is `float32` on a CPU, else `bfloat16`.", one_of("auto", "float32", "bfloat16")),
        Field("model.attention", "auto", "`auto` uses the device's attention kernels, and `xla` plain XLA.", one_of("auto", "xla"), free_on_resume=True),
        Field("model.lora_rank", 0, "The rank of the LoRA adapters. 0 trains every weight.", NOT_NEGATIVE, limit=10_000),
        Field("model.lora_alpha", 32.0, "Adapters are scaled by alpha / rank.", POSITIVE),
        # The environment. Any field that a config adds to this section is passed to the environment's constructor.
        Field("env.name", FieldReference("", object), "The environment's import path."),
        Field("env.max_turns", 50, "An episode ends after this many turns.", POSITIVE),
        Field("env.history", 2, "Earlier observations, each with its action, that a prompt shows.", NOT_NEGATIVE),
        Field("env.dialogue", FieldReference("rebuilt", object), "`rebuilt` writes a new prompt each turn; `chat` grows one conversation. Or an import path."),
        Field("env.template", "", "A prompt file, in place of the environment's own."),
        Field("env.skills_dir", "", "A skill library, in place of the environment's own."),
        Field("env.actors", 0, "Processes that run games on each host. 0 is one for each core, up to 32.", NOT_NEGATIVE, free_on_resume=True, limit=1_000),
        Field("env.timeout", 120.0, "Seconds that a game's step, or the scoring of a group, may take before it is tried again.", POSITIVE, free_on_resume=True),
        # The dialogue. An empty field leaves the choice to the environment.
        Field("dialogue.layout", "standard", "`standard`, or `reference` for the prompts and parser of SDAR's code.", one_of("standard", "reference")),
        Field("dialogue.first_template", "", "A prompt file for an episode's first turn."),
        Field("dialogue.follow_up_template", "", "A prompt file for a chat's later messages."),
        Field("dialogue.system_prompt", "", "The system prompt's text."),
        Field("dialogue.parser", FieldReference("", object), "The import path of a function from a reply to `(action, valid)`."),
        Field("dialogue.stop_strings", (), "A reply ends with the first of these that it contains.", NAMES),
        Field("dialogue.thinking", False, "The chat template's `enable_thinking`. Parsers and stop strings then skip the reasoning."),
        # Rollouts.
        Field("rollout.tasks", 16, "Tasks in an update, which may have up to a million episodes.", POSITIVE, limit=100_000),
        Field("rollout.group_size", 8, "Episodes played on each task.", POSITIVE, limit=100_000),
        Field("rollout.refill_rounds", 0, "How often an update may replace the groups whose rewards are all equal.", NOT_NEGATIVE, limit=1_000),
        Field("rollout.task_source", FieldReference("", object), "Your own class that chooses the training tasks, as `file.py:name`."),
        Field("rollout.max_prompt_tokens", 2048, "A longer prompt is shortened. Skills do not count, and are never cut.", POSITIVE, limit=1_000_000),
        Field("rollout.too_long", "refuse", "`refuse` or `skip` a task whose own prompt, as in a data set, is too long. It is never cut.", one_of("refuse", "skip")),
        Field("rollout.max_response_tokens", 512, "A response is cut off at this length.", POSITIVE, limit=300_000),
        Field("rollout.temperature", 1.0, "Of sampling in training, and of every log-prob in the loss.", POSITIVE),
        Field("rollout.slots", 0, "Responses that a device decodes at a time. 0 chooses from its memory.", NOT_NEGATIVE, free_on_resume=True, limit=100_000),
        Field("rollout.threads", 1, "Games that an actor steps at once. Above 1, results may differ by rounding from run to run.", POSITIVE, free_on_resume=True, limit=10_000),
        Field("rollout.sync_tokens", 8, "Tokens decoded before finished responses make room for new prompts.", POSITIVE, free_on_resume=True, limit=1_000_000),
        # Rewards.
        Field("reward.signal", "won", "Whether an episode is rewarded for winning (`won`), or by its `score`.", one_of("won", "score")),
        Field("reward.win", 10.0, "The reward for a win, or for a score of 1."),
        Field("reward.format_penalty", 0.1, "Subtracted from an invalid turn by the `turn` and `gigpo` advantages.", NOT_NEGATIVE),
        Field("reward.gigpo_discount", 0.95, "The discount of GiGPO's returns.", FRACTION),
        Field("reward.gigpo_divides_by_std", True, "Whether GiGPO divides advantages by their standard deviation."),
        # The policy's loss.
        Field("loss.policy", "ppo", "`ppo` clips each token's ratio, `gspo` one ratio for the response, and `cispo` caps it.", one_of("ppo", "gspo", "cispo")),
        Field("loss.mean", "auto", "Over `tokens`, over `responses`, or Dr. GRPO's `constant`. `auto` is `responses` for `gspo` and `sdft`, else `tokens`.", one_of("auto", "tokens", "responses", "constant")),
        Field("loss.clip", 0.2, "The probability ratio is clipped to 1 ± this.", POSITIVE),
        Field("loss.clip_high", placeholder(float), "If set, the ratio's upper limit is 1 + this.", POSITIVE),
        Field("loss.dual_clip", 3.0, "The largest ratio that counts under a negative advantage, in `ppo`.", ABOVE_ONE),
        Field("loss.cispo_cap", 5.0, "The largest ratio in `cispo`.", POSITIVE),
        Field("loss.sampler_cap", 0.0, "The sampler correction's cap, usually 2. 0 is no correction.", NOT_NEGATIVE),
        Field("loss.entry_clip", 0.05, "The most that one entry of the vocabulary adds to `opsd_full`'s divergence.", POSITIVE),
        Field("loss.kl_coef", 0.01, "The weight of the KL penalty against the initial model.", NOT_NEGATIVE),
        Field("loss.entropy_coef", 0.001, "The weight of the entropy bonus."),
        Field("loss.skip_cut_replies", False, "Leave replies that were cut off out of the loss, as DAPO does."),
        # PCSD's weighting. pcsd_jax/weighting.py explains and checks these.
        Field("pcsd.coef", 0.01, "λ, the weight of the distillation loss, also in `sdar`.", NOT_NEGATIVE),
        Field("pcsd.n_min", 1, "The short window, in tokens.", limit=10_000),
        Field("pcsd.n_max", 8, "The long window, in tokens.", limit=10_000),
        Field("pcsd.n_trend", placeholder(int), "The window in which the trend is measured. `n_max` unless set.", limit=10_000),
        Field("pcsd.alpha", 0.8, "The decay from token to token within a window."),
        Field("pcsd.tau_low", 0.05, "Below this variance of the gap, the short window is used."),
        Field("pcsd.tau_high", 0.5, "Above this variance, the long window is used."),
        Field("pcsd.gamma", 0.3, "How strongly a falling gap lowers a token's weight."),
        Field("pcsd.beta", 5.0, "β, the sharpness of the gate, also in `sdar`."),
        # Optimisation.
        Field("train.updates", 150, "The length of the run.", POSITIVE, free_on_resume=True),
        Field("train.epochs", 1, "Passes over an update's episodes.", POSITIVE, limit=1_000),
        Field("train.minibatch_rows", 256, "The most turns in one optimiser step.", POSITIVE),
        Field("train.optimizer", "adamw", "`adamw`, or `muon` for small models from random weights. Muon on several devices needs `pmap`.", one_of("adamw", "muon")),
        Field("train.learning_rate", 1e-6, "The peak learning rate.", NOT_NEGATIVE),
        Field("train.warmup_updates", 0, "The learning rate rises linearly over this many updates.", NOT_NEGATIVE),
        Field("train.decay", "constant", "The learning rate after the warm-up: `constant`, `linear` or `cosine`.", one_of("constant", "linear", "cosine")),
        Field("train.decay_updates", 0, "The update at which the decay ends, at a tenth of the peak.", NOT_NEGATIVE),
        Field("train.adam_b1", 0.9, "Adam's β₁, and Muon's momentum.", BELOW_ONE),
        Field("train.adam_b2", 0.999, "Adam's β₂.", BELOW_ONE),
        Field("train.adam_eps", 1e-8, "Adam's ε.", POSITIVE),
        Field("train.weight_decay", 0.01, "Decoupled weight decay.", NOT_NEGATIVE),
        Field("train.max_grad_norm", 1.0, "The gradient is clipped to this global norm.", POSITIVE),
        Field("train.max_skipped_steps", 3, "A step with a non-finite gradient is skipped. This many in a row stop the run.", POSITIVE, free_on_resume=True),
        Field("train.old_logp", "auto", "Old log-probs: `auto` and `sampler` take the sampler's, and `recompute` scores again.", one_of("auto", "sampler", "recompute")),
        Field("train.every_row", False, "Also compute the rows that can have no gradient. Only a benchmark needs this.", free_on_resume=True),
        Field("train.micro_tokens", 0, "Tokens that a device computes at a time. 0 chooses from its memory.", NOT_NEGATIVE, free_on_resume=True, limit=100_000_000),
        Field("train.length_step", 0, "Micro-batches are padded to a multiple of this. 0 means 256.", NOT_NEGATIVE, free_on_resume=True, limit=100_000),
        Field("train.remat", "auto", "`light` keeps activations, `full` recomputes them, and `auto` chooses from the memory.", one_of("auto", "light", "full"), free_on_resume=True),
        # Supervised training, which launch/sft.py does.
        Field("sft.data", (), "Demonstrations: JSON or Parquet files of chats, runs' folders, or saved episodes.", NAMES),
        Field("sft.episodes", "won", "Which saved episodes are imitated: `won` or `all`.", one_of("won", "all")),
        Field("sft.too_long", "refuse", "`refuse` or `skip` a turn beyond the token limits of `rollout`.", one_of("refuse", "skip")),
        Field("sft.steps", 1, "Optimiser steps in an update, which may have up to a million turns.", POSITIVE),
        Field("sft.epochs", 0.0, "If above 0, it sets the run's length in place of `train.updates`.", NOT_NEGATIVE, free_on_resume=True),
        # Validation, checkpoints and logs.
        Field("eval.every", 5, "Updates between validations. A run also validates at its start and end.", NOT_NEGATIVE, free_on_resume=True),
        Field("eval.episodes", 128, "The size of the fixed validation sample. A smaller split's tasks repeat evenly.", POSITIVE, limit=1_000_000),
        Field("eval.temperature", 0.4, "Of sampling in validation and evaluation. 0 is greedy.", NOT_NEGATIVE),
        Field("checkpoint.every", 5, "Updates between checkpoints. A run also saves when it ends or stops.", NOT_NEGATIVE, free_on_resume=True),
        Field("checkpoint.keep", 2, "How many of the newest checkpoints are kept.", POSITIVE, free_on_resume=True),
        Field("checkpoint.keep_best", True, "Also keep the checkpoint that validated best.", free_on_resume=True),
        Field("log.episodes_every", 10, "Updates between saved episodes. The first and last update's are saved too.", NOT_NEGATIVE, free_on_resume=True),
        Field("log.groups", 2, "Groups of episodes that are saved each time.", NOT_NEGATIVE, free_on_resume=True),
        Field("log.loggers", (), "Further metric loggers: `wandb`, or import paths.", NAMES, free_on_resume=True),
        Field("log.profile_update", 0, "The update that JAX's profiler records, up to 2 million kernels of each phase. 0 records none.", NOT_NEGATIVE, free_on_resume=True),
    ]  # fmt: skip


def get_config() -> ConfigDict:
    config = ConfigDict()
    for field in fields():
        section, _, name = field.name.rpartition(".")
        if section and section not in config:
            config[section] = ConfigDict()
        parent = config[section] if section else config
        parent[name] = field.default
    return config.lock()
