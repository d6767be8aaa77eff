from pcsd_jax.configs import base


def get_config():
    config = base.get_config()
    config.model.path = "model"
    config.env.update(name="corridor/environment.py:Corridor", max_turns=4, actors=1)
    config.rollout.update(tasks=3, group_size=4, max_prompt_tokens=48, max_response_tokens=16, slots=4)
    config.train.update(updates=1, minibatch_rows=24, micro_tokens=128, length_step=64, learning_rate=1e-3)
    config.eval.update(every=2, episodes=8, temperature=1.0)
    config.checkpoint.keep = 1
    config.log.groups = 1
    return config
