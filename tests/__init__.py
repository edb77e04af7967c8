"""Here, since every process of a run imports this package, and most do so before torch."""

import gc

# Imports, collection and torch.compile make millions of objects that last. By default Python looks for cycles after
# every 700, which takes a tenth of a run.
gc.set_threshold(50_000)
