"""Bounds far above real use, so that a broken or hostile file is refused before it hurts."""

MAX_ROW = 16_000_000
"""Characters in a row, and so in a cell."""

MAX_DEPTH = 64
"""Lists and objects inside one another."""

HEADER_ROWS = 50
"""Filled rows among which the header is sought."""

MAX_EXPANSION = 200
"""How many times its own size a compressed file may unpack to, once past `FREE_EXPANSION`."""

FREE_EXPANSION = 100_000_000
"""Bytes that any file may unpack to."""
