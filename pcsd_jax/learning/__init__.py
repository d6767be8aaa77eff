"""Turns episodes into new weights: packing, scoring and the optimiser step."""
