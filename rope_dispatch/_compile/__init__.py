"""What exists for torch.compile, export and tracers: the ops in `torch.ops`, and the ways in and out of them."""
