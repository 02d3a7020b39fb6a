"""Real Dynamo on loopback, for the demo, the tests and capacity runs. Nothing here imports Dynamo."""

from .cluster import Cluster, Frontend, ScriptedWorker
from .models import Model, Script
from .processes import ClusterError, Process, free_ports

__all__ = [
    "Cluster",
    "ClusterError",
    "Frontend",
    "Model",
    "Process",
    "Script",
    "ScriptedWorker",
    "free_ports",
]
