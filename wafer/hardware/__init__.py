"""A wafer's description, its presets and files, and its dead cores."""
