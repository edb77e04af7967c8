"""Reads a model's code to see what it does with q and k, and rewrites it. Nothing here runs that code."""
