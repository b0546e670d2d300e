"""Model files: reading their headers, and getting them from the hub or an address."""
