"""Making a copy: decide, plan, stream, read back, publish. `commands.py` is the outline."""
