"""Frequencies, scalings and axes. They know nothing of any model."""
