"""Whether a quantization_config describes the tensors to each engine, and what an engine misreads all the same."""
