"""What runs the models, as the proxy sees it."""
