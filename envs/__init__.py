"""Environments: text in, text out. Nothing here imports JAX or a tokenizer."""
