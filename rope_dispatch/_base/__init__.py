"""Argument checks, option groups, and the hooks into PyTorch that every other layer uses."""
