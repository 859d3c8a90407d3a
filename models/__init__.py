"""Model configs, checkpoints, the operator graph and a NumPy reference."""
