"""Runs a model's functions and modules on small CPU tensors, to see what they compute."""
