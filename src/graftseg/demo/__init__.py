"""`graftseg demo`: the main job, on scans that it makes itself."""

from graftseg.demo.story import run_demo

__all__ = ["run_demo"]
