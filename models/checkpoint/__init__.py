"""Weights and tokenizers, from a folder or from the Hugging Face Hub."""
