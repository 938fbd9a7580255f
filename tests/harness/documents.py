"""Small real PDF, Word and PNG files. Each function writes one, and returns its path."""

import struct
import zlib

import docx
import pypdf
from pypdf.generic import DictionaryObject, NameObject, StreamObject

SCAN = object()
"""A page of a PDF that holds an image and no text."""


def write_pdf(path, *pages, password=None):
    """Each page is its text in Windows-1252, `SCAN`, or the bytes of a content stream.

    With the password "", the file is encrypted and yet anyone can open it.
    """
    writer = pypdf.PdfWriter()
    font = _dictionary(
        Type="/Font", Subtype="/Type1", BaseFont="/Helvetica", Encoding="/WinAnsiEncoding"
    )
    for each in pages:
        page, stream = writer.add_blank_page(595, 842), StreamObject()
        page[NameObject("/Resources")] = _dictionary(Font=_dictionary(F1=font))
        stream.set_data(_content(each))
        page.replace_contents(stream.flate_encode())
    if password is not None:
        writer.encrypt(password, "owner", algorithm="AES-128")
    writer.write(_with_folder(path))
    return path


def _content(page):
    if page is SCAN:
        return b"q 595 0 0 842 0 0 cm BI /W 2 /H 2 /CS /G /BPC 8 ID \x00\xff\xff\x00 EI Q"
    if isinstance(page, bytes):
        return page
    lines = (f"<{line.encode('cp1252').hex()}> Tj T*" for line in page.splitlines())
    return f"BT /F1 12 Tf 14 TL 72 770 Td {' '.join(lines)} ET".encode()


def _dictionary(**entries):
    return DictionaryObject(
        {
            NameObject(f"/{key}"): NameObject(value) if isinstance(value, str) else value
            for key, value in entries.items()
        }
    )


def write_docx(path, *blocks, header=None):
    """Each block is a paragraph's text, or a table as a list of rows."""
    document = docx.Document()
    if header:
        document.sections[0].header.paragraphs[0].text = header
    for block in blocks:
        if isinstance(block, str):
            document.add_paragraph(block)
            continue
        table = document.add_table(len(block), len(block[0]))
        for row, texts in zip(table.rows, block, strict=True):
            for cell, text in zip(row.cells, texts, strict=True):
                cell.text = text
    document.save(_with_folder(path))
    return path


def write_png(path, width=8, height=8, colour=(255, 0, 0)):
    chunks = [
        b"IHDR" + struct.pack(">IIBBBBB", width, height, 8, 2, 0, 0, 0),
        b"IDAT" + zlib.compress((b"\0" + bytes(colour) * width) * height),
        b"IEND",
    ]
    framed = (struct.pack(f">I{len(c)}sI", len(c) - 4, c, zlib.crc32(c)) for c in chunks)
    _with_folder(path).write_bytes(b"\x89PNG\r\n\x1a\n" + b"".join(framed))
    return path


def _with_folder(path):
    path.parent.mkdir(parents=True, exist_ok=True)
    return path
