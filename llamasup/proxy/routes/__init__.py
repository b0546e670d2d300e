"""The routes that llamasup answers itself."""
