"""Working with other systems: systemd, Ray, RPC workers and other programs' configs."""
