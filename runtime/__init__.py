"""What the host does while the mesh runs: prompts, the generation loop and sampling."""
