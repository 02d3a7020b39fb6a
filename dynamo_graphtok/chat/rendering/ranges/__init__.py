"""Placeholders for a body's long strings, and the plan of a prompt that points into the body."""
