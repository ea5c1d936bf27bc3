"""A copy's other files, held against the original's."""
