"""Short programs on the public API, run by `waferscale learn`."""
