"""The bundled sweeps."""
