"""Remembers validated calls by their signature, and runs later ones without validation."""
