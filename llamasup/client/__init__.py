"""The async client, for llamasup or a bare llama-server."""
