"""From placed stages to a verified Program."""
