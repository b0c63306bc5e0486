"""What other libraries must be told about the device. Each patch says why no public hook serves."""
