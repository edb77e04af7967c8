"""What the backends with a C++ extension share: its build, and the replay of validated calls in `csrc/`."""
