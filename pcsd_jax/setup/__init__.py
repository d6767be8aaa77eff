"""From a config to what a run needs: its experiment, its plan for the devices, its programs and its first state."""
