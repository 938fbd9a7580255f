"""Laying out the paragraphs and tables of a marked-up document as plain text."""

import re

_SPACE = re.compile(r"[ \t\n\r\f]+")


class TextLayout:
    """A blank line parts paragraphs. A table's row is one line, with " | " between its cells."""

    def __init__(self) -> None:
        self._pieces: list[str] = []
        self._gap = ""
        """The white space that goes before the next text, if any follows."""
        self._cells: list[int] = []
        """For each table that is open, the columns that the last cell of its current row covers."""

    @property
    def text(self) -> str:
        return "".join(self._pieces)

    def write(self, text: str) -> None:
        """Add text with its white space as it is."""
        if text:
            self._pieces += [self._gap if self._pieces else "", text]
            self._gap = ""

    def write_words(self, text: str) -> None:
        """Add text in which any run of white space is one space."""
        for index, word in enumerate(_SPACE.split(text)):
            if index:
                self._widen_gap(" ")
            self.write(word)

    def break_line(self) -> None:
        self._widen_gap(" " if self._cells else "\n")

    def break_paragraph(self) -> None:
        self._widen_gap(" " if self._cells else "\n\n")

    def start_table(self) -> None:
        self.break_paragraph()
        self._cells.append(0)

    def end_table(self) -> None:
        self._cells.pop()
        self._widen_gap("\n" if self._cells else "\n\n")

    def start_row(self) -> None:
        self._widen_gap("\n")
        if self._cells:
            self._cells[-1] = 0

    def start_cell(self, span: str | None = None) -> None:
        """`span` is the number of columns that it covers, so that later cells keep theirs."""
        self._widen_gap(" ")
        if self._cells:
            self.write(" ".join("|" * self._cells[-1]))
            self._widen_gap(" ")
            self._cells[-1] = int(span) if span and re.fullmatch("[1-9][0-9]?", span) else 1

    def _widen_gap(self, gap: str) -> None:
        self._gap = max(self._gap, gap, key=("", " ", "\n", "\n\n").index)
