"""Splitting a prompt at its `## ` headings. The text before the first is the opening."""

import re

OPENING = ""
_FENCE = re.compile(r" {0,3}(`{3,}|~{3,})")


def split(prompt: str) -> dict[str, str]:
    """The sections by slug, in order. Concatenated, they equal the prompt."""
    sections, slug, fence = {OPENING: ""}, OPENING, ""
    for line in prompt.splitlines(keepends=True):
        if found := _FENCE.match(line):
            fence = found[1] if not fence else "" if found[1].startswith(fence) else fence
        elif not fence and line.startswith("## "):
            slug = stem = re.sub(r"\W+", "-", line[3:].casefold()).strip("-") or "section"
            number = 1
            while slug in sections:
                slug = f"{stem}-{(number := number + 1)}"
        sections[slug] = sections.get(slug, "") + line
    return sections


def join(sections: dict[str, str]) -> str:
    *earlier, last = [text for text in sections.values() if text] or [""]
    return "".join(text if text.endswith("\n") else f"{text}\n" for text in earlier) + last
