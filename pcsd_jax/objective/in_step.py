"""The probe still imports these names from here."""

from pcsd_jax.learning.step import token_values, tokens_of  # noqa: F401
from pcsd_jax.objective.methods import Method

with_weights = Method.weighted
