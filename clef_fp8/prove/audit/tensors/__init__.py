"""A copy's tensors, held against the original's."""
