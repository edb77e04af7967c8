"""How a cache is laid out: its tensors as a job's sinks, and its slots."""
