"""A compiler for PyTorch programs that communicate and mutate."""
