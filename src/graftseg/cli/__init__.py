"""The command line: it parses, calls `Model`, and prints."""

import atexit
import gc
import sys

from graftseg.cli.commands import app
from graftseg.runtime.errors import GraftsegError, explain, print_traceback_if_asked
from graftseg.runtime.terminal import escaping_output


def _skip_last_collection() -> None:
    if "triton" not in sys.modules:  # it would list its frozen objects as leaks
        gc.freeze()


def main() -> None:
    """Run a command. Exit 0: all done. 1: some cases failed. 2: bad usage or data. 3: an unexpected error."""
    # Torch's import leaves a great many objects. Searching them for cycles, again and again and at exit, takes 0.4 s.
    gc.set_threshold(50_000)
    atexit.register(_skip_last_collection)
    with escaping_output():
        try:
            app(prog_name="graftseg")
        except Exception as error:
            print_traceback_if_asked(error)
            message, code = (str(error), 2) if isinstance(error, GraftsegError) else (explain(error), 3)
            sys.stderr.write(f"Error: {message}\n")  # in one piece, since every process of a distributed run prints it
            sys.exit(code)
