"""What is known of model families. A new family is one value in `table.py`."""
