"""Finds the keys of a config that a table would not reflect."""
