"""How work is laid over devices and hosts, and whether it fits."""
