"""Weight types, and the quantisation schemes that checkpoints declare."""
