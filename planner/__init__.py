"""Capacity, speed and cost on wafers and GPUs."""
