"""Reading hand-edited YAML and text files, with a line number in every error."""

from pinfold.yaml_reader.documents import Document, decode, load, parse, read_text

__all__ = ["Document", "decode", "load", "parse", "read_text"]
