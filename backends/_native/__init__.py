"""The kernels in `csrc/` and their host code, shared by the `cuda` and `hip` backends."""
