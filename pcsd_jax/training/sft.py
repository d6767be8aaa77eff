"""The public name of supervised training, which lives in `supervised/`."""

from pcsd_jax.supervised.loop import train as train
