"""The ways to distil on the reading task. distil_search.py has the plan."""

from pcsd_jax.configs.sweeps.distil_search import comparison, controls

sweep = comparison("reading", controls("pcsd"), seeds=8)
