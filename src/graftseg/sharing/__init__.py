"""Exporting an expert to a file, importing one, and forgetting one."""

from graftseg.sharing.exporting import export
from graftseg.sharing.forgetting import Forgotten, forget
from graftseg.sharing.importing import Imported, import_file

__all__ = ["Forgotten", "Imported", "export", "forget", "import_file"]
