"""The command line: it parses, calls `Model`, and prints."""

import sys

from graftseg.cli.commands import app
from graftseg.errors import GraftsegError


def main() -> None:
    """Exit 0: all done. 1: some cases were not. 2: bad usage or data, and nothing changed."""
    try:
        app(prog_name="graftseg")
    except GraftsegError as error:
        print(f"Error: {error}", file=sys.stderr)
        sys.exit(2)
