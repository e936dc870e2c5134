"""`graftseg demo`: the main job, on scans that it makes itself."""

from graftseg.demo.walkthrough import run_demo

__all__ = ["run_demo"]
