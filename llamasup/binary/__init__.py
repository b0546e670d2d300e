"""Building the pinned llama-server, and finding and probing any llama-server."""
