"""Compare the names of structures."""

import re
import unicodedata


def name_key(name: str) -> str:
    """Return the form in which names are compared: without case, spaces, underscores or hyphens."""
    return re.sub(r"[\s_-]", "", unicodedata.normalize("NFKC", name).casefold())
