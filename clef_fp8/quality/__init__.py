"""How far a copy's answers move from its original's. `compare.py` is the outline."""
