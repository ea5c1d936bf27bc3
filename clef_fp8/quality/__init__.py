"""`python -m clef_fp8.quality` is compare-models."""
