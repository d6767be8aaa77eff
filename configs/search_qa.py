"""Search-QA with SDAR's recipe: Qwen2.5-3B-Instruct, 128 questions × 8 episodes, 150 updates.

    python launch/train.py --config=configs/search_qa.py --config.env.retriever_url=http://127.0.0.1:8000/retrieve

Without a URL, it searches corpus.jsonl in env.data_dir. Meant for a TPU v5e-8 or larger.
"""

from ml_collections import ConfigDict

from pcsd_jax.configs import base


def get_config() -> ConfigDict:
    config = base.get_config()
    config.model.path = "Qwen/Qwen2.5-3B-Instruct"
    config.env.update(name="pcsd_jax.envs.search_qa:SearchQA", max_turns=4, history=4)
    with config.unlocked():
        config.env.data_dir = ""  # empty for the default folder, where the questions are downloaded if need be
        config.env.retriever_url = ""  # empty to search the folder's corpus with the embedded index
        config.env.retriever_wait = 90.0  # seconds for which a failing search is tried; keep it below env.timeout
        config.env.passages = 3  # returned by each search
    config.rollout.update(tasks=128, group_size=8, max_prompt_tokens=4096, max_response_tokens=512)
    config.reward.update(win=1.0, format_penalty=0.01)
    config.loss.kl_coef = 0.001
    config.train.update(updates=150, learning_rate=1e-6, warmup_updates=15, minibatch_rows=256)
    config.eval.update(episodes=1024, temperature=0.0)
    return config
