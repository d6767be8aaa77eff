"""Writes a run's checkpoint as a Hugging Face folder, with LoRA merged, the tokenizer and the chat template."""

import argparse

from pcsd_jax.commands.stopping import cleaning_up_on_signals


def add_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--workdir", required=True, metavar="RUN", help="the run, which may still be training")
    parser.add_argument("--out", required=True, metavar="DIR", help="a new or empty folder")
    parser.add_argument("--update", type=int, help="which checkpoint (default: the last)")
    parser.add_argument("--dtype", choices=("float32", "bfloat16"), default="float32", help="(default: float32)")
    parser.add_argument("--base", default="", metavar="MODEL", help="the run's model.path, if that has moved")


@cleaning_up_on_signals()
def run(flags: argparse.Namespace) -> None:
    import jax

    from pcsd_jax.runs.export import export
    from pcsd_jax.runs.folder import Workdir

    jax.config.update("jax_platforms", "cpu")  # the run may still hold the accelerator
    update = export(Workdir(flags.workdir), flags.out, flags.update, flags.dtype, flags.base)
    print(f"The model after update {update} is in {flags.out}")
