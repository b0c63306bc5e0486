"""Sharding a whole model: `parallelize`, and the FSDP wrapper."""
