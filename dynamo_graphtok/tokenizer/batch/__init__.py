"""Encode many texts at once. Texts and ids each travel as one buffer with offsets, as Arrow keeps them."""
