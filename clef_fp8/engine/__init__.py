"""From a source to a proven copy. Nothing here knows a format by name, and nothing here is public."""
