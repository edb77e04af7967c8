"""What all backends may use: builds, the build cache, replay, warnings, and torch's private names."""
