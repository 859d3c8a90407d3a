"""Users' own kernels: `capture` freezes a function, `compiler` and `rewrites` compile it, and `kernel` runs it."""
