"""Reading a model from the Hugging Face Hub, within its limit on requests."""
