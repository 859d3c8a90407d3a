"""Builds the Program of a hand-written mesh program: `memory` places its data, and `program` adds its steps."""
