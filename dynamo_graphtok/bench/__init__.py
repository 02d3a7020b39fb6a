"""`graphtok bench`: this tokenizer beside its peers, on the same texts in the same run."""
