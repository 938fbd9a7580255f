"""`pinfold init`: create a project from a template, or add one to an existing repository."""

from pinfold.scaffold.new_project import create

__all__ = ["create"]
