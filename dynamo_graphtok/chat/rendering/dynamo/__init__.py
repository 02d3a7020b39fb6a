"""Dynamo's dialect of Jinja, its shaping of messages, and its built-in layouts."""
