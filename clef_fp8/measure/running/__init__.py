"""Running one model, or its quantized copy, in transformers a layer at a time."""
