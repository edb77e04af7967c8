"""A job's arithmetic in tensor ops, shared by `torch`, `ascend` and the differentiable fallback."""
