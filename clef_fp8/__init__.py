"""Exact, verified quantized copies of open models."""
