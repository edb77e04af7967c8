"""The lowest layer: torch's private names, the state of devices and memory, threads and warnings."""
