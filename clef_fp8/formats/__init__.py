"""A file a format. `table.py` lists them."""
