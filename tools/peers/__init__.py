"""Scripts that run in the peers' environment, which requirements.txt describes."""
