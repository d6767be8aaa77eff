"""Using a model: evaluating it, playing with it from Python or by hand, and exporting it."""
