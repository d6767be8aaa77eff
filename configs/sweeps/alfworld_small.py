"""GRPO and PCSD on the real ALFWorld with the small model, as in benchmarks/README.md. Only the method differs.

    python launch/sweep.py --sweep=alfworld_small

It shows that both learn. It cannot rank them: it has three seeds, and the paper's small distillation coefficient.
"""

from pcsd_jax.configs.sweeps import Sweep

sweep = Sweep(
    configs=["alfworld_small"],
    settings={"grpo": {"method": "grpo"}, "pcsd": {"method": "pcsd"}},
    seeds=3,
    untrained={"vanilla": False, "skill_prompt": True},
    against=["grpo", "vanilla"],
    splits=["valid_unseen"],
)
