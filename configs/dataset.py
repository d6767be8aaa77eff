"""One-turn tasks from a data set, scored by reward functions that were written for TRL or for verl.

    python launch/train.py --config=configs/dataset.py --config.env.train_data=train.csv \\
        --config.env.prompt={question} --config.env.privileged={solution} --config.env.reward=rewards.py:correct

docs/examples/capitals.py is a whole task in one file.
"""

from ml_collections import ConfigDict
from ml_collections.config_dict import FieldReference, placeholder

from pcsd_jax.configs import base


def get_config() -> ConfigDict:
    config = base.get_config()
    config.model.path = "Qwen/Qwen2.5-0.5B-Instruct"
    config.env.update(name="pcsd_jax.envs.dataset:Dataset", max_turns=1)
    with config.unlocked():
        # Each of these two takes files, folders, OWNER/NAME:SPLIT on the hub, a datasets.Dataset or a list of dicts.
        config.env.train_data = FieldReference("", object)  # Several are joined.
        config.env.valid_data = FieldReference("", object)  # Several are reported apart. Empty holds out a tenth.
        config.env.prompt = ""  # the user's message, such as "{question}"; empty to use the column named prompt
        config.env.privileged = ""  # what only the teacher reads, such as "The answer is {answer}."
        config.env.reward = FieldReference("", object)  # file.py:name; or several, in a tuple or between commas
        config.env.reward_weights = ()  # one for each reward; empty for 1 each
        config.env.won_by = ""  # the name of the reward that decides a win, if there are several
        config.env.won_at = placeholder(float)  # the least reward that wins, if it is not on a scale from 0 to 1
    config.rollout.update(tasks=8, group_size=8, max_prompt_tokens=1024, max_response_tokens=256)
    config.reward.update(signal="score", win=1.0)
    config.eval.temperature = 0.0
    return config
