"""Keeping control characters off the terminal. Names come from files, and could move the cursor or forge a line."""

import io
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from typing import Any, TextIO, cast

# C0 and C1 controls, line separators, overrides of the writing direction, and bytes of a file name that are no UTF-8.
_CONTROL = re.compile("[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")


def printable(text: str) -> str:
    r"""The text as one line, with each control character spelled as Python does: `\x1b`, `\n`."""
    return _CONTROL.sub(lambda match: ascii(match[0])[1:-1], text)


@contextmanager
def escaping_output() -> Iterator[None]:
    """Escape all but line breaks on standard output and error, which covers what libraries print too."""
    with redirect_stdout(cast(TextIO, _Escaping(sys.stdout))), redirect_stderr(cast(TextIO, _Escaping(sys.stderr))):
        yield


def unescaped(stream: TextIO) -> TextIO:
    """Return the underlying stream. A progress bar needs it, to move the cursor."""
    return unescaped(stream.stream) if isinstance(stream, _Escaping) else stream


class _Escaping:
    def __init__(self, stream: TextIO | None) -> None:
        self.stream = stream or io.StringIO()  # None where the process was started without it

    def write(self, text: str) -> int:
        self.stream.write("\n".join(map(printable, text.split("\n"))))
        return len(text)

    def __getattr__(self, name: str) -> Any:
        if name == "buffer":  # click would write to it directly
            raise AttributeError(name)
        return getattr(self.stream, name)
