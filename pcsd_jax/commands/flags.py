"""Flags that several commands share."""

import argparse
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from ml_collections import ConfigDict


def add_config_flags(parser: argparse.ArgumentParser, required: bool = True) -> None:
    parser.add_argument(
        "--config",
        required=required,
        metavar="FILE",
        help="a config file, or a bundled one's name such as alfworld; --config.a.b=VALUE sets one field",
    )
    parser.set_defaults(overrides=[])


def config_from(flags: argparse.Namespace) -> "ConfigDict":
    """The config that --config names, or else the one stored in --workdir, with the overrides."""
    from pcsd_jax import settings as checks
    from pcsd_jax import settings as loading
    from pcsd_jax.runs.folder import Workdir

    overrides = loading.parse_overrides(flags.overrides)
    config = loading.load_config(flags.config) if flags.config else Workdir(flags.workdir).config()
    checks.check_config(loading.override(config, overrides))
    return config


def positive(text: str) -> int:
    if not text.isdecimal() or int(text) == 0:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number above 0")
    return int(text)


def update_or_best(text: str) -> int | str:
    if text != "best" and not text.isdecimal():
        raise argparse.ArgumentTypeError(f"{text!r} is neither the number of an update nor 'best'")
    return text if text == "best" else int(text)
