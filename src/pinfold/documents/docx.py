"""The text of a Word file, from its XML.

python-docx leaves tracked insertions, content controls, text boxes and footnotes out of its text,
and unpacks every image.
"""

import zipfile
from typing import Any, BinaryIO

from pinfold.documents import limits
from pinfold.documents.errors import UnreadableDocument, parser_errors
from pinfold.documents.layout import TextLayout
from pinfold.errors import require

_COMPOUND_FILE = b"\xd0\xcf\x11\xe0"
_MANIFEST = "[Content_Types].xml"
_CONTENT_TYPE = "application/vnd.openxmlformats-officedocument.wordprocessingml.{}+xml"
_MAIN = "document.main"
_READING_ORDER = ("header", _MAIN, "footnotes", "endnotes", "footer")
# Tracked deletions, a second copy of a text box for old programs, and tab stops.
_UNSEEN = {"del", "moveFrom", "Fallback", "pPr"}
_CHARACTERS = {"tab": "\t", "ptab": "\t", "noBreakHyphen": "-"}


def read_text(file: BinaryIO, name: str) -> str:
    etree = require("lxml.etree", extra="documents", purpose=f"Reading {name}")
    if file.read(len(_COMPOUND_FILE)) == _COMPOUND_FILE:
        raise UnreadableDocument(
            f"{name}: is encrypted, or is in Word's old .doc format; "
            "save it as .docx with no password"
        )
    parser = etree.XMLParser(resolve_entities=False, remove_comments=True, remove_pis=True)
    with parser_errors(name, "a Word document"), zipfile.ZipFile(file) as archive:

        def parse(parts: list[str]) -> list[Any]:
            _check_size([archive.getinfo(part) for part in parts], name)
            roots = []
            for part in parts:
                # Read bit by bit, a part yields no more than the size that it declares.
                with archive.open(part) as stream:
                    roots.append(etree.parse(stream, parser).getroot())
            return roots

        [manifest] = parse([_MANIFEST])
        texts = [_text(root) for root in parse(_text_parts(manifest))]
    # The first, odd and even pages often have the same header.
    return "\n\n".join(dict.fromkeys(filter(None, texts)))


def _text_parts(manifest: Any) -> list[str]:
    def parts(kind: str) -> list[str]:
        found = manifest.iterfind(f"*[@ContentType='{_CONTENT_TYPE.format(kind)}'][@PartName]")
        return sorted({each.get("PartName").removeprefix("/") for each in found})

    # The Open XML SDK makes the main part's type the default for ".xml", and names no part.
    main = parts(_MAIN) or ["word/document.xml"]
    return [part for kind in _READING_ORDER for part in (main if kind == _MAIN else parts(kind))]


def _check_size(parts: list[zipfile.ZipInfo], name: str) -> None:
    # zipfile puts no bound on the other methods, which Word does not allow.
    if any(part.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED) for part in parts):
        raise zipfile.BadZipFile("unsupported compression")
    unpacked = sum(part.file_size for part in parts)
    limits.check(unpacked, limits.MAX_UNPACKED_BYTES, "bytes of XML once unpacked", name)


def _text(root: Any) -> str:
    layout = TextLayout()
    _lay_out(root, layout)
    return layout.text.strip()


def _lay_out(element: Any, layout: TextLayout) -> None:
    tag = element.tag.rpartition("}")[2]
    match tag:
        case "t":
            layout.write(element.text or "")
        case "br" | "cr":
            layout.break_line()
        case "p":
            layout.break_paragraph()
        case "tbl":
            layout.start_table()
        case "tr":
            layout.start_row()
        case "tc":
            span = element.find("{*}tcPr/{*}gridSpan")
            layout.start_cell(None if span is None else next(iter(span.values()), None))
        case _ if tag in _CHARACTERS:
            layout.write(_CHARACTERS[tag])
        case _ if tag in _UNSEEN:
            return
    for child in element:
        _lay_out(child, layout)
    if tag == "tbl":
        layout.end_table()
    elif tag == "p":
        layout.break_paragraph()
