"""Checks and times rope_dispatch beside its peers: run `python -m benchmarks` on an NVIDIA GPU."""
