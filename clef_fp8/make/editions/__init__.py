"""Frozen: what manifests of formats 1 and 2, which record no decisions, need to give their old files."""
