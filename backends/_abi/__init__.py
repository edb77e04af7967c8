"""What Python and the kernels agree on: a job as C structs, the fault words, and a move's table of layers."""
