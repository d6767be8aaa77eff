"""A small ALFWorld that needs no download, and the tiny base model that plays it."""
