"""Load tests, capacity searches and sizing reports."""
