"""Compile a Jinja template to a Python function."""
