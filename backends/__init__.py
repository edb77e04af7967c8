"""The backends, and the canonical job that they run. Internal: nothing here is public API."""
