"""Says whether a teacher is worth a run, without training. `measure.py` puts the parts in order."""
