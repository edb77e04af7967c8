"""The manual, the examples, the package, the tree and the CI lanes."""
