"""The measurements, and the target that each is held to."""
