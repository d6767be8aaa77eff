import textwrap

import pytest
from tiny import ROOT

from pcsd_jax.commands import launch

EXAMPLES = ROOT / "docs/examples"


@pytest.fixture(scope="session")
def swept(tiny_model, tmp_path_factory):
    """A real sweep's flags and its folder of runs. The setting `own` uses all four examples of docs/extending.md."""
    folder = tmp_path_factory.mktemp("sweep")
    source = f"""
        from pcsd_jax.analysis.sweeps import Sweep
        from pcsd_jax.import_paths import import_object
        from pcsd_jax.objective.methods import Method

        own = Method(
            loss=import_object("{EXAMPLES}/own_loss.py:method").loss,
            weighting=import_object("{EXAMPLES}/own_weighting.py:method").weighting,
            context=import_object("{EXAMPLES}/own_context.py:method").context,
        )
        sweep = Sweep(
            configs=["{ROOT}/tests/corridor/config.py"],
            untrained={{"skill_prompt": True}},
            settings={{
                "pcsd": {{"method": "pcsd"}},
                "own": {{"method": __file__ + ":own", "advantage": "{EXAMPLES}/own_advantage.py:leave_one_out"}},
            }},
            seeds=1,
            against=["pcsd"],
            analyze="pcsd",
        )
    """
    (folder / "mine.py").write_text(textwrap.dedent(source))
    flags = [f"--sweep={folder}/mine.py", f"--workdir={folder}", f"--config.model.path={tiny_model}"]
    flags += ["--config.train.updates=1", "--config.log.groups=3"]
    launch("sweep", flags)
    return flags, folder / "config"
