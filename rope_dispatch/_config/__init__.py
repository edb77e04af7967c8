"""The reader behind `RopeTable.from_config`, and the scaling formulas that `RopeTable.build` shares with it."""
