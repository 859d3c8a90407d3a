"""What a Program costs in cycles, traffic and colors, worked out without weights or values."""
