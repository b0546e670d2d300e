"""Running as a systemd service: what we tell it, the unit's text, and installing that."""
