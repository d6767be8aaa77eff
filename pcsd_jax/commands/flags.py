"""Flags that several commands share."""

import argparse
import sys

from ml_collections import ConfigDict

from pcsd_jax.configs import base
from pcsd_jax.errors import UserError
from pcsd_jax.settings import flatten, load_config, override, parse_overrides, resolved


def add_config_flags(parser: argparse.ArgumentParser, required: bool = True) -> None:
    parser.add_argument(
        "--config",
        required=required,
        metavar="FILE",
        help="a config file, or a bundled one's name such as alfworld; --config.a.b=VALUE sets one field",
    )
    parser.add_argument("--fields", action="store_true", help="list the config's fields, their values and meanings")
    parser.set_defaults(overrides=[])


def config_from(flags: argparse.Namespace) -> ConfigDict:
    """Returns the config that --config names, or else the one stored in --workdir, with the overrides."""
    from pcsd_jax.runs.folder import Workdir

    if not flags.config and not flags.workdir:
        raise UserError("Give a run as --workdir=RUN, or a config as --config=FILE.")
    overrides = parse_overrides(flags.overrides)
    config = resolved(
        override(load_config(flags.config) if flags.config else Workdir(flags.workdir).config(), overrides)
    )
    if flags.fields:
        meanings = {field.name: field.description for field in base.fields()}
        for name, value in flatten(config).items():
            print(f"--config.{name}={value!r}\n    {meanings.get(name, 'The config file describes this field.')}")
        sys.exit()
    return config


def positive(text: str) -> int:
    if not text.isdecimal() or int(text) == 0:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number above 0")
    return int(text)


def update_or_best(text: str) -> int | str:
    if text != "best" and not text.isdecimal():
        raise argparse.ArgumentTypeError(f"{text!r} is neither the number of an update nor 'best'")
    return text if text == "best" else int(text)
