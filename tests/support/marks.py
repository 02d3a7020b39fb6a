"""Texts that spell control tokens."""

_BESIDE = [" ", "  ", "\n", "\n\n", " \n", "\t", "/", "a", " the", "'s", "12", "中", "\u0301", "▁", "<", "|>"]
_BESIDE += ["\U000f0000", "\U000f0001", " " * 70, "word" * 20]


def hostile_text(rng, tokens, count):
    """Whole and cut tokens, between what may merge with their neighbours, and transformers' own marks."""
    pool = [*tokens * 2, *(token[:-1] for token in tokens[:2]), *_BESIDE]
    return "".join(rng.choices(pool, k=count))
