"""The public classes and functions, on any one backend."""
