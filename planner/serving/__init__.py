"""A discrete-event simulation of serving, one for wafers and GPUs, and the search for replicas that meet targets."""
