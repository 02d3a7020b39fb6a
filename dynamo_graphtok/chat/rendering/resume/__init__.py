"""Checkpoints, and the analysis that lets a template resume from its last turn."""
