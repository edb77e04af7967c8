"""`RopeTable.from_config` and the scaling formulas."""
