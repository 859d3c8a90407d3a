"""From an operator graph to a verified Program: partition, place, lower, verify."""
