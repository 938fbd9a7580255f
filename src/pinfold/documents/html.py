"""The visible text of an HTML page."""

from collections.abc import Mapping

from pinfold.documents.errors import UnreadableDocument, parser_errors
from pinfold.documents.layout import TextLayout
from pinfold.documents.plain import decode
from pinfold.errors import require

_UNSEEN = {"script", "style", "template", "title", "iframe", "noembed", "noframes"}
_LINES = {"br", "caption", "dd", "div", "dt", "figcaption", "legend", "li", "option", "summary"}
_PARAGRAPHS = {
    *("address", "article", "aside", "blockquote", "center", "details", "dl", "fieldset"),
    *("figure", "footer", "form", "h1", "h2", "h3", "h4", "h5", "h6", "header", "hr", "main"),
    *("nav", "ol", "p", "pre", "section", "textarea", "ul"),
}


def read_text_and_title(content: bytes, name: str, encoding: str | None) -> tuple[str, str | None]:
    etree = require("lxml.etree", extra="documents", purpose=f"Reading {name}")
    charsets = require("w3lib.encoding", extra="documents", purpose=f"Reading {name}")
    source = decode(content, name, charsets.html_body_declared_encoding(content) or encoding)
    page = _Page()
    with parser_errors(name, "HTML"):
        # Events, and no tree: libxml2 drops what lies too deep in one, as after unclosed tags.
        parser = etree.HTMLParser(target=page, encoding="utf-8", huge_tree=True)
        etree.fromstring(source.encode(), parser)
    if parser.error_log.filter_from_fatals():
        raise UnreadableDocument(f"{name}: the HTML cannot be parsed to its end; save it again")
    return page.layout.text, page.title.text or None


class _Page:
    """A target for lxml's parser, which ends every element that it starts."""

    def __init__(self) -> None:
        self.layout, self.title = TextLayout(), TextLayout()
        self._open: list[str] = []
        self._unseen = self._preformatted = 0
        """How many of the open elements are of that kind, or lie inside an unseen one."""

    def start(self, tag: str, attributes: Mapping[str, str]) -> None:
        self._open.append(tag)
        if self._unseen or tag in _UNSEEN:
            self._unseen += 1
        elif tag == "table":
            self.layout.start_table()
        elif tag == "tr":
            self.layout.start_row()
        elif tag in ("td", "th"):
            self.layout.start_cell(attributes.get("colspan"))
        else:
            self._preformatted += tag == "pre"
            self._break(tag)

    def end(self, tag: str) -> None:
        self._open.pop()
        if self._unseen:
            self._unseen -= 1
        elif tag == "table":
            self.layout.end_table()
        else:
            self._preformatted -= tag == "pre"
            self._break(tag)

    def data(self, text: str) -> None:
        if self._open[-2:] == ["head", "title"]:
            self.title.write_words(text)
        elif not self._unseen:
            (self.layout.write if self._preformatted else self.layout.write_words)(text)

    def close(self) -> None:
        """lxml requires it."""

    def _break(self, tag: str) -> None:
        if tag in _PARAGRAPHS:
            self.layout.break_paragraph()
        elif tag in _LINES:
            self.layout.break_line()
