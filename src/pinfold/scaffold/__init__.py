"""`pinfold init`: a new project from a template, or what an existing repository lacks of one."""

from pinfold.scaffold.creating import ROOT_PROJECT, Created, create

__all__ = ["ROOT_PROJECT", "Created", "create"]
