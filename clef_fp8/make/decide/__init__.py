"""What becomes of each tensor. `conversion.py` has the types."""
