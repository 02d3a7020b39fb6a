"""The Prometheus metrics of a replica, of its requests, and of all replicas together."""
