"""Model pointers: a model's title, key, endpoint and identity, found without calling it."""

import os
import re
from typing import Any

from pinfold.errors import UsageError
from pinfold.models import weights
from pinfold.specs import Pointer

_DATED = re.compile(r"\d{4}-\d{2}-\d{2}|20\d{6}|-\d{3,4}$|-v\d+:\d+$|@")
_DEFAULT_KEY_VARIABLES = {"openai": "OPENAI_API_KEY", "anthropic": "ANTHROPIC_API_KEY"}
_URL_VARIABLES = {
    "openai": "OPENAI_BASE_URL",
    "anthropic": "ANTHROPIC_BASE_URL",
    "azure": "AZURE_OPENAI_ENDPOINT",
}
USUAL_URLS = {"openai": "https://api.openai.com/v1", "anthropic": "https://api.anthropic.com"}


def title(pointer: Pointer) -> str:
    revision = f"@{pointer.revision[:12]}" if pointer.revision else ""
    return f"{pointer.provider}:{pointer.name}{revision}"


def drift_warning(pointer: Pointer) -> str | None:
    """A warning, if the same pointer may mean another model tomorrow."""
    if pointer.provider == "local":
        if weights.is_pinned(pointer):
            return None
        return f'{pointer.name} can change under this pointer; give its "revision" and "sha256"'
    if "latest" in pointer.name or not (pointer.base_url or _DATED.search(pointer.name)):
        return (
            f'"{pointer.name}" looks like an alias, which its provider can move to another model; '
            "name a dated version if there is one"
        )
    return None


def endpoint(pointer: Pointer) -> str:
    """The URL that an SDK given this pointer sends to, or "" where that is not known here."""
    family = pointer.provider.split("-")[0]
    from_environment = os.environ.get(_URL_VARIABLES.get(family, ""))
    return (pointer.base_url or from_environment or USUAL_URLS.get(family, "")).rstrip("/")


def key_variable(pointer: Pointer) -> str | None:
    """A key is never sent to an endpoint that did not name it."""
    default = None if pointer.base_url else _DEFAULT_KEY_VARIABLES.get(pointer.provider)
    return pointer.api_key_env or default


def api_key(pointer: Pointer, where: str) -> str | None:
    if (variable := key_variable(pointer)) is None or pointer.provider == "local":
        return None
    key = os.environ.get(variable, "").strip()
    if key and key.isascii() and key.isprintable():
        return key
    fault = "holds a character that no key has" if key else "is not set"
    raise UsageError(f"{where}: the variable {variable} {fault}; export it with the model's key")


def identity(pointer: Pointer) -> dict[str, Any]:
    """The fields of a pointer that can change an answer."""
    ignored = {"api_key_env", "price", "fallback", "accepts", "max_file_bytes"}
    return pointer.model_dump(mode="json", exclude_defaults=True, exclude=ignored)
