"""The reconciler: pure functions that decide what must happen next."""
