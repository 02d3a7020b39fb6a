"""One replica's HTTP server: its connections, its queue and a request's path."""
