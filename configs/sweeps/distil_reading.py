"""The ways to distil on the reading task. distil_search.py has the plan."""

from pcsd_jax.configs.sweeps.distil_search import METHODS, comparison, controls

COEFFICIENTS = dict.fromkeys(METHODS, 1.0)  # to be chosen by the search

sweep = comparison("reading", COEFFICIENTS, controls("pcsd", "opd"), seeds=3)
