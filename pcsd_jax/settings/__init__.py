"""From flags to a checked config, and the inputs that it names."""
