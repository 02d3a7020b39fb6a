"""One process drives the GPU for several others: `service` runs in that one, and `link` in the rest."""
