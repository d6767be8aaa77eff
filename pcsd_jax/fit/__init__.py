"""Checks on a CPU whether a run fits an accelerator, and forecasts its time."""
