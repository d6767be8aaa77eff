"""Tasks → actors ⇄ sampler → episodes. Actor processes import this file: no JAX here."""
