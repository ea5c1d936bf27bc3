"""The commands: flags become values here, and results become text."""
