"""The hardware, the Program, and the three readers of a Program."""
