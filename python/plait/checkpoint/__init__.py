"""Checkpoints: plait's own format, and PyTorch's `torch.distributed.checkpoint`."""
