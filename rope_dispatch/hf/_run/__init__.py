"""What a rewritten method calls. This runs in every layer of every step, so each Python call counts."""
