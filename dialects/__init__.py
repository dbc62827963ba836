"""The IR: its types, ops, index algebra and verifier. Imports xdsl only."""
