"""ALFWorld: household tasks as text games."""

from pcsd_jax.envs.alfworld.download import prepare
from pcsd_jax.envs.alfworld.environment import AlfWorld, open_game

__all__ = ["AlfWorld", "open_game", "prepare"]
