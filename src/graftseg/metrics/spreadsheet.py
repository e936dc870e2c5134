"""Write CSV that is safe to open in a spreadsheet."""

import csv
import io
from collections.abc import Iterable, Mapping, Sequence

_FORMULA_STARTS = ("=", "+", "-", "@")


def to_csv(columns: Sequence[str], rows: Iterable[Mapping[str, object]]) -> str:
    """Return a header line and the rows. None and missing keys become empty cells, and text never becomes a formula."""
    out = io.StringIO()
    out.write(",".join(columns) + "\n")
    # All text is quoted, since spreadsheets may also split cells at semicolons, tabs and carriage returns.
    writer = csv.DictWriter(out, columns, quoting=csv.QUOTE_NONNUMERIC, lineterminator="\n")
    writer.writerows({column: _cell(value) for column, value in row.items()} for row in rows)
    return out.getvalue()


def _cell(value: object) -> object:
    # Quotes alone do not stop a formula, and some spreadsheets trim white space before they look for one.
    if isinstance(value, str) and value.lstrip().startswith(_FORMULA_STARTS):
        return f"'{value}"
    return value
