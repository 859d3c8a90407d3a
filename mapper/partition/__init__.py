"""The solvers that cut the operator graph into stages, and shape and place them."""
