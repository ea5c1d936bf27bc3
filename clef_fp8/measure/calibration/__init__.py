"""calibrate-model: one run of the original, for the statistics that the converter rounds by. `run.py` is the outline."""
