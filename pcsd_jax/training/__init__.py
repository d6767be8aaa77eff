"""Episodes → padded batch → frozen scores → step → state and metrics."""
