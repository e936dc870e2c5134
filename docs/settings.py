"""Write the table of keys in settings.md from the schemas. Run it after changing anything in `graftseg.config`."""

import ast
import inspect
import json
from itertools import pairwise
from pathlib import Path
from typing import get_args

from pydantic_core import to_jsonable_python

from graftseg.config.base import Frozen
from graftseg.config.overrides import fields_of
from graftseg.config.plan import Plan
from graftseg.config.recipe import Recipe

PAGE, START = Path(__file__).with_suffix(".md"), "## Keys of the plan"


def tables(schema: type[Frozen], prefix: str = "", default: Frozen | None = None) -> list[str]:
    """List the described keys of a schema, and then those of each table in it."""
    body = ast.parse(inspect.getsource(schema)).body[0].body
    described = {
        field.target.id: " ".join(text.value.value.split())
        for field, text in pairwise(body)
        if isinstance(field, ast.AnnAssign) and isinstance(text, ast.Expr)
    }
    rows, nested, settable = [], [], fields_of(Plan) | fields_of(Recipe)
    for name, field in schema.model_fields.items():
        value = getattr(default, name) if default else field.default
        kinds = (field.annotation, *get_args(field.annotation))
        if prefix + name in settable and name in described:
            shown = "" if field.is_required() and not default else f"`{json.dumps(to_jsonable_python(value))}`"
            rows.append(f"| `{name}` | {shown} | {described[name]} |")
        for kind in (kind for kind in kinds if isinstance(kind, type) and issubclass(kind, Frozen)):
            nested += tables(kind, f"{prefix}{name}.", value if isinstance(value, Frozen) else None)
    title = f"### `{prefix[:-1]}`\n\n{inspect.getdoc(schema).split(chr(10) * 2)[0]}\n\n" if prefix else ""
    return [title + "\n".join(["| key | default | meaning |", "|---|---|---|", *rows])] * bool(rows) + nested


def page() -> str:
    introduction = PAGE.read_text().partition(START)[0]
    return introduction + "\n\n".join([START, *tables(Plan), "## Keys of the recipe", *tables(Recipe)]) + "\n"


if __name__ == "__main__":
    PAGE.write_text(page())
