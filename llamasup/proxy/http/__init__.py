"""Speaking HTTP with clients: sockets, connections, access and responses."""
