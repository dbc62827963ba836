"""From the IR to Python and Triton source."""
