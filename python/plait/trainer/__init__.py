"""`plait train`. Its dependencies are the extra `plait[train]`."""
