"""A prompt as its sections. Each begins at a `## ` heading, except the nameless opening."""

import re

OPENING = ""
_FENCE = re.compile(r" {0,3}(`{3,}|~{3,})")


def split(prompt: str) -> dict[str, str]:
    """By slug, in order. Joined again, they are the prompt."""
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
