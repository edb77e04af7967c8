"""The kernels of `cuda` and `hip`, their launcher, and the Python that plans and compiles them."""
