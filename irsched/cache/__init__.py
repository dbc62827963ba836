"""Keeps what was traced and compiled on disk, for later processes."""
