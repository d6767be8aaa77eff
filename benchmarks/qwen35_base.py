"""Makes a small Qwen3.5 by the recipe of the quickstart's model, for the quickstart to train in its place.

python benchmarks/qwen35_base.py DIR
python launch/train.py --config=quickstart --config.model.path=DIR --config.train.learning_rate=1e-4
"""

import argparse
import dataclasses
from pathlib import Path

from pcsd_jax.console import show_progress
from pcsd_jax.hardware.devices import start_jax
from pcsd_jax.model.spec import ATTENTION, DELTA_NET, DeltaNetSpec
from pcsd_jax.quickstart.build import SPEC, build

QWEN35 = dataclasses.replace(
    SPEC, family="qwen3_5", rope_share=0.25, period=(DELTA_NET, ATTENTION), delta_net=DeltaNetSpec(2, 4, 16, 16)
)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("output", type=Path, help="a new folder")
    output = parser.parse_args().output
    if output.exists():
        parser.error(f"{output} exists. Give a new folder.")
    show_progress()
    start_jax()
    build(output, spec=QWEN35)


if __name__ == "__main__":
    main()
