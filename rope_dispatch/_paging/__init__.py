"""How a cache is laid out: its operands, its slots, and the form in which compiled code gets it."""
