import os

if "GRAPHTOK_EVALS" not in os.environ:  # `make test-evals` sets it
    collect_ignore = ["test_lm_eval.py"]
