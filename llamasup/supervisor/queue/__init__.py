"""Where requests wait, and which of them goes next to which worker."""
