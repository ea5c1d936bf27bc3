"""Holding a copy that has no manifest, and that anybody may have made, against its original."""
