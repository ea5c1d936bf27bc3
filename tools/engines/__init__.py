"""Asking transformers and vLLM about every family that both know: `make engines`. `__main__.py` is the outline."""
