"""One module for each command: options in, one call, a report out."""
