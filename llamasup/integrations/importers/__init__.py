"""Writing our config from llama-swap's, or from llama-server's presets."""
