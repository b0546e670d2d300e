"""`llamasup build`, for a checkout: it takes the same options."""

import sys

from llamasup.cli.app import app

if __name__ == "__main__":
    app(["build", *sys.argv[1:]], prog_name="llamasup")
