"""An agent that is ordinary Python round a chat client, as an environment. docs/agents.md describes it."""

from pcsd_jax.envs.agent.environment import AgentEnvironment, Endpoint

__all__ = ["AgentEnvironment", "Endpoint"]
