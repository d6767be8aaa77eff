from pcsd_jax.configs import dataset


def says_answer(completions, answer, **columns):
    return [float(right in reply[0]["content"]) for reply, right in zip(completions, answer, strict=True)]


def get_config():
    config = dataset.get_config()
    config.model.update(path="model", lora_rank=1)
    config.env.update(train_data="rows.csv", prompt="{question}", privileged="{answer}", actors=1)
    config.env.reward = "config.py:says_answer"
    config.rollout.update(tasks=3, group_size=4, max_prompt_tokens=48, max_response_tokens=16, slots=4)
    config.train.update(updates=1, minibatch_rows=24, micro_tokens=128, length_step=64, learning_rate=1e-3)
    config.eval.update(every=2, episodes=4, temperature=1.0)
    config.checkpoint.keep = 1
    config.log.groups = 1
    return config
