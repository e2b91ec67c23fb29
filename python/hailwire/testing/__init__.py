"""A running mesh inside your own tests."""

from hailwire.testing.crashes import crash_everywhere
from hailwire.testing.meshes import local_mesh

__all__ = ["crash_everywhere", "local_mesh"]
