"""Where a copy came from: by its manifest (`commands.py`), or from its original alone (`audit/`)."""
