"""One-turn tasks from a file of your own, scored by reward functions with the signature of TRL's.

    python launch/train.py --config=configs/dataset.py --config.env.train_data=train.csv \\
        --config.env.prompt={question} --config.env.privileged={solution} --config.env.reward=rewards.py:correct

docs/examples/capitals.py is a whole task in one file.
"""

from ml_collections import ConfigDict
from ml_collections.config_dict import FieldReference

from pcsd_jax.configs import base


def get_config() -> ConfigDict:
    config = base.get_config()
    config.model.path = "Qwen/Qwen2.5-0.5B-Instruct"
    config.env.update(name="pcsd_jax.envs.dataset:Dataset", max_turns=1)
    with config.unlocked():
        config.env.train_data = ""  # a file of JSON Lines, JSON, Parquet or CSV
        config.env.valid_data = ""  # empty to hold out a tenth of the training prompts, and at most 500
        config.env.prompt = ""  # the user's message, such as "{question}"; empty to use the column named prompt
        config.env.privileged = ""  # what only the teacher reads, such as "The answer is {answer}."
        config.env.reward = FieldReference("", object)  # file.py:name; or several, in a tuple or between commas
    config.rollout.update(tasks=8, group_size=8, max_prompt_tokens=1024, max_response_tokens=256)
    config.reward.update(signal="score", win=1.0)
    config.eval.temperature = 0.0
    return config
