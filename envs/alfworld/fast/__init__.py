"""An ALFWorld engine that gives exactly the official one's text, without a planner.

dialects.py recognises a game's domain and grammar, problem.py reads its room, goal.py grounds its goal,
and game.py plays it.
"""

from pcsd_jax.envs.alfworld.fast.game import FastGame

__all__ = ["FastGame"]
