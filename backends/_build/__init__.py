"""Builds C++ and GPU code once, keeps it in a cache, and starts a backend on a device."""
