"""What is kept of requests: their history and metrics."""
