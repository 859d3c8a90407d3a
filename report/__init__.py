"""Terminal, JSON, HTML and trace views. They show results and compute none."""
