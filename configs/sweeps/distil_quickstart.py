"""The ways to distil on the quickstart, with three teachers. distil_search.py has the plan."""

from pathlib import Path

from pcsd_jax.configs.sweeps.distil_search import METHODS, comparison, controls

COEFFICIENTS = {"sdar": 1.0, "pcsd": 1.0, "opd": 5.0, "pcsd_full": 5.0}  # chosen by the search
MISLEADING = {"env.skills_dir": str(Path(__file__).with_name("misleading_skills"))}

teachers = {(method, "misled"): MISLEADING for method in METHODS} | controls(*METHODS)
sweep = comparison("quickstart", COEFFICIENTS, teachers, seeds=10, splits=["valid_unseen"], repeats=2)
