"""Hardware as the cost model sees it: presets, and this machine."""
