"""Service discovery for the pod: the supervisor follows the deployment's, and its children follow it."""
