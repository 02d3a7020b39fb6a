import os

# `make test-agents` installs the agents, and names their folder in this variable.
if "GRAPHTOK_AGENTS" not in os.environ:
    collect_ignore = ["test_sessions.py"]
