"""From PyTorch to the IR."""
