"""Finding credentials by their place in a URL or a connection string, whatever their value.

No pattern reads far from where it begins, so the time is linear in the text. A credential never
takes in a quote or a backslash that is not its own, so JSON is still JSON once it is redacted.
"""

import re
from collections.abc import Iterator
from typing import NamedTuple

REDACTED = "[REDACTED]"

_UNPRINTABLE = r"\x00-\x20\x7f\ufffd"
_END = rf"{_UNPRINTABLE}\"<>\\`"
_MARK = r"\[\w{1,128}\]"
_PORT = r"\d{1,5}[,;|?#&')\]]"
_LOGIN = re.compile(
    rf":(?<=\w\w:)(?:\\{{0,2}}/){{2}}(?P<user>{_MARK}|[\w.%+~@$!=*{{}}-]{{0,256}}+)"
    # A password may hold an @ of its own. In `docker://alpine:3@sha256:…` there is none.
    rf":(?!{_PORT})(?P<secret>[^{_END}/@]{{0,4096}}+(?:@[^{_END}/@,;'|)]{{0,256}}+(?=@)){{0,8}})"
    r"@(?!sha\d+:)"
)
_TOKEN_LOGIN = re.compile(
    r":(?:(?<=http:)|(?<=https:))(?:\\{0,2}/){2}"
    r"(?P<secret>[\w-]{16,4096}+)(?::(?:x-oauth-basic)?)?@"
)
_ENCODED_LOGIN = re.compile(
    r"%3A%2F%2F(?:[\w.+~-]|%25){0,256}+%3A(?P<secret>(?:[\w.+~!*-]|%(?!40|2F)){1,1024}+)%40",
    re.IGNORECASE,
)
_ORACLE_LOGIN = re.compile(
    rf"jdbc:oracle:\w{{1,8}}:[\w$#]{{1,128}}/(?P<secret>[^{_END}@]{{1,256}}+)@"
)
_GO_LOGIN = re.compile(rf":(?<=\w:)(?P<secret>[^{_END}/:@]{{1,256}}+)@(?:tcp|unix)\(")
_QUERY = re.compile(
    r"(?:[?&]|&amp;|\\u0026)"
    r"(?:password|passwd|pwd|sslpassword|(?:client_)?secret|api[_-]?key|subscription-key"
    r"|(?:access|refresh|private|auth)_?token|x-(?:amz|goog)-(?:signature|security-token)"
    r"|key(?==AIza)|(?P<ambiguous>sig|signature|token))"
    rf"=(?P<secret>{_MARK}|[^{_END}&#',;)\]]++)",
    re.IGNORECASE,
)
_PAIR = re.compile(
    r"(?:(?<![^\s;:\"'=])(?:(?:ssl)?password|passwd|pwd|accountkey|sharedaccesskey)) ?=(?!=)"
    r"(?:(?<= =) )?(?P<secret>"
    r"\{(?:[^}\"\\\n]|\}\}){1,256}+\}"
    r"|'(?![\s+,])[^'\"\\\n]{1,256}+'"
    r"|\"(?![\s+,:}\]])[^\"\\\n]{1,256}+\"(?=;)"
    r"|\\\"(?![\s+,])[^\"\\\n]{1,256}+\\\"(?=;)"
    rf"|[^{_END};']{{0,1024}}[^{_END};',.:)])",
    re.IGNORECASE,
)
_OTHER_PAIR = re.compile(
    r"jdbc:|\b(?:host|hostaddr|dbname|server|data source|driver|dsn|uid|user|user id|username"
    r"|database|accountname|endpoint)(?:=| = ?[^;]{1,128};)",
    re.IGNORECASE,
)
_SQL_CLAUSE = re.compile(r"\b(?:where|set|and|or) $", re.IGNORECASE)
_END_OF_STRING = re.compile(r'[\n"]|\\n|, ')
_NEARBY = 200

_PLACEHOLDER = re.compile(
    rf"{_MARK}|\[[A-Z_-]+\]|\$\{{.*|\$\(.*|\{{\{{.*|\$[A-Z_]+|%s|%\(\w+\)s?|%[A-Z_]+%"
    r"|\?|\$\d\d?|\{[A-Za-z_.]*\}|\{[\w.]+[\[(].*|[*.…•#_-]*"
    r"|(?i:x+|(?:(?:my|your|the|db|some|example|test)[_-]?)*"
    r"(?:pass(?:wd|word)?|pwd?|secret|token|(?:api[_-]?)?key|signature)(?:[_-]?here)?"
    r"|x-oauth-basic|change[_-]?me|redacted|example|none|null)"
)
_SOURCE_PLACEHOLDER = re.compile(
    r"\{[\w.!:]*\}.*|\$\w+|[A-Z]+(?:_[A-Z]+)+|[\w.]+[\[(].*|(?i:(?:your|my)[_-][a-z_-]+)"
    r"|[a-z_]+(?:\.[a-z_]+)+|[:@][a-z_]+|postgres|mysql|root|admin|guest|test|tiger|bar"
)
_RANDOM = re.compile(r"(?=.*\d)(?=.*[A-Za-z])|gh[pousr]_|github_pat_|glpat-|hf_")


class Credential(NamedTuple):
    start: int
    end: int
    value: str


def find(text: str) -> list[Credential]:
    """The credentials in the text, in order, less placeholders such as `${PASSWORD}`."""
    return [each for each in _candidates(text) if not is_placeholder(each.value)]


def find_in_source(text: str) -> list[Credential]:
    """Like `find`, less what in code or a manual is an expression or a well-known default."""
    return [each for each in find(text) if not _SOURCE_PLACEHOLDER.fullmatch(each.value)]


def is_placeholder(value: str) -> bool:
    return bool(_PLACEHOLDER.fullmatch(value))


def redact(text: str) -> str:
    return _replace(text, find(text))


def redact_marks(text: str) -> str:
    """Also where a variable's name stands for one, which depends on the machine that wrote it."""
    return _replace(text, [each for each in _candidates(text) if re.fullmatch(_MARK, each.value)])


def _replace(text: str, found: list[Credential]) -> str:
    if not found:
        return text
    starts, ends = [0, *(each.end for each in found)], [*(each.start for each in found), None]
    return REDACTED.join(text[start:end] for start, end in zip(starts, ends, strict=True))


def _candidates(text: str) -> list[Credential]:
    found: list[Credential] = []
    for start, end in sorted(_spans(text), key=lambda span: (span[0], -span[1])):
        if found and start < found[-1].end:
            start, end = found[-1].start, max(end, found.pop().end)
        found.append(Credential(start, end, text[start:end]))
    return found


def _spans(text: str) -> Iterator[tuple[int, int]]:
    """Nearly every text fails the quick tests, and meets no pattern."""
    if "@" in text:
        for pattern in _LOGIN, _ORACLE_LOGIN, _GO_LOGIN:
            yield from (each.span("secret") for each in pattern.finditer(text) if each["secret"])
        tokens = _TOKEN_LOGIN.finditer(text)
        yield from (each.span("secret") for each in tokens if _RANDOM.match(each["secret"]))
    if "%40" in text:
        yield from (each.span("secret") for each in _ENCODED_LOGIN.finditer(text))
    if "=" in text:
        yield from (each.span("secret") for each in _QUERY.finditer(text) if _is_secret(each))
    if "=" in text and any(word in text.lower() for word in ("passw", "pwd", "key=", "key =")):
        yield from (_unquoted(each) for each in _PAIR.finditer(text) if _has_neighbour(each))


def _is_secret(parameter: re.Match[str]) -> bool:
    """`?signature=required` and `?token=2` are ordinary data."""
    value = parameter["secret"]
    looks_random = len(value) >= 8 and _RANDOM.match(value)
    return not parameter["ambiguous"] or bool(looks_random or re.fullmatch(_MARK, value))


def _has_neighbour(pair: re.Match[str]) -> bool:
    """A connection string also names a host or a user. Prose, arguments and SQL are left be."""
    text, start, end = pair.string, pair.start(), pair.end()
    before = _END_OF_STRING.split(text[max(start - _NEARBY, 0) : start])[-1]
    after = _END_OF_STRING.split(text[end : end + _NEARBY])[0]
    named = _OTHER_PAIR.search(before) or _OTHER_PAIR.search(after)
    return bool(named and not _SQL_CLAUSE.search(before))


def _unquoted(pair: re.Match[str]) -> tuple[int, int]:
    start, end = pair.span("secret")
    quote = {"'": 1, '"': 1, "\\": 2}.get(pair["secret"][0], 0)
    return start + quote, end - quote
