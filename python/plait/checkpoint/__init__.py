"""Checkpoints: plait's own format, PyTorch's `torch.distributed.checkpoint`, and Hugging Face's weights."""
