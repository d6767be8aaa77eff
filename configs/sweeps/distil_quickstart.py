"""The ways to distil on the quickstart, with three teachers. distil_search.py has the plan."""

from pathlib import Path

from pcsd_jax.configs.sweeps.distil_search import METHODS, comparison, controls

MISLEADING = {"env.skills_dir": str(Path(__file__).with_name("misleading_skills"))}

teachers = {(method, "misled"): MISLEADING for method in METHODS} | controls(*METHODS)
sweep = comparison("quickstart", teachers, seeds=10, splits=["valid_unseen"], repeats=2)
