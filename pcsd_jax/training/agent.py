"""The public names for playing with a trained model, which lives in `inference/`."""

from pcsd_jax.inference.agent import Agent as Agent
from pcsd_jax.inference.agent import load_agent as load_agent
