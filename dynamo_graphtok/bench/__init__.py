"""`graphtok bench`: this tokenizer beside its peers, on the same texts in the same run.

Two cases let the peers' word caches help: `append`, where they have seen the history as in live traffic,
and `documents`, whose passages repeat.
"""
