"""PCSD in JAX. Actor processes import this file, so it must not import JAX."""

__version__ = "0.1.0"
