"""Bundled experiments: `--config=alfworld` names `alfworld.py` in this folder."""
