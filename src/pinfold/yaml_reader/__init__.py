"""Text and YAML that people edit by hand, with every mistake named by its line."""

from pinfold.yaml_reader.documents import Document, decode, load, parse, read_text

__all__ = ["Document", "decode", "load", "parse", "read_text"]
