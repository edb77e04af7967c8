"""The kernels of `cuda` and `hip`, their launcher, and the Python that tiles and compiles them."""
