"""The GPU kernels of `cuda` and `hip`, their host code, and what the `cpu` backend shares with them."""
