"""The facts that are in a model's code, and in no config."""
