"""What is known of models, as tables."""
