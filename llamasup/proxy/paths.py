"""The paths that llamasup answers itself. Those of a worker are in `dialects`."""

OWN_PREFIX = "/llamasup/"
HEALTH = ("/health", "/v1/health")
MODEL_LISTS = ("/v1/models", "/models")
MODEL_PREFIXES = ("/v1/models/", "/models/")
PAGE_FILES = {"": "index.html", "page.js": "page.js", "page.css": "page.css"}
PAGES = frozenset({"/", "/llamasup", *(OWN_PREFIX + name for name in PAGE_FILES)})
