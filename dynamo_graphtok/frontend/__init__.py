"""A Dynamo frontend that tokenizes with this package. Run it with `python -m dynamo_graphtok.frontend`."""
