"""calibrate-model: one run of the original, for the statistics that the converter rounds by. Start at `run.py`."""
