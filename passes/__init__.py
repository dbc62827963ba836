"""The passes and the analyses that they share. `pipeline` puts them in order."""
