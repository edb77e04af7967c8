"""What the adapters share: checks of the peers' arguments, the calls of our ops, and writes in place."""
