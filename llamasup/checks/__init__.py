"""Everything that is checked before a launch. The result is a `Plan`."""
