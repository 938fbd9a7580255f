"""`pinfold init`: create a project from a template, or add one to an existing repository."""

from pinfold.scaffold.new_flow import add_flow
from pinfold.scaffold.new_project import create

__all__ = ["add_flow", "create"]
