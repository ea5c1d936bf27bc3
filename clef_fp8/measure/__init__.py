"""Running a copy beside its original, with torch. `run.py` is the outline."""
