"""Running llama-server: a worker is one process, and a model admits requests to its worker."""
