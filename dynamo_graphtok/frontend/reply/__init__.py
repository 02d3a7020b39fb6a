"""From a worker's chunks to the client's response."""
