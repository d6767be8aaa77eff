"""An agent as it is written: a function of (row, endpoint) that calls an OpenAI-style client and returns a reward.

    python launch/train.py --config=configs/agent.py --config.env.agent=my_agent.py:solve \\
        --config.env.train_data=train.csv --config.env.privileged={solution}

docs/agents.md describes it, and configs/reading_agent.py is a whole example.
"""

from ml_collections import ConfigDict
from ml_collections.config_dict import FieldReference

from pcsd_jax.configs import dataset


def get_config() -> ConfigDict:
    config = dataset.get_config()  # env.train_data, env.valid_data and env.privileged are as they are there.
    with config.unlocked():
        for field in ("prompt", "reward", "reward_weights", "won_by", "won_at"):
            del config.env[field]
        config.env.agent = FieldReference("", object)  # file.py:name, or the function; plain or async
    config.env.update(name="pcsd_jax.envs.agent:AgentEnvironment", max_turns=20)
    config.env.dialogue = "chat"  # The agent writes its prompts. This only prepares the step for calls that grow.
    config.env.timeout = 600.0  # for what the agent does between two calls
    config.rollout.max_prompt_tokens = 4096
    return config
