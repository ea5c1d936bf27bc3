"""What a checkpoint is: its files and headers, where they are stored, and the hashes that they must have."""
