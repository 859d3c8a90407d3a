"""The Program: its buffers, its steps and the kernels that they run."""
