"""A model's files, from a folder or from Hugging Face, checked against the hash that pins them."""

import hashlib
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from logging import CRITICAL
from pathlib import Path, PurePosixPath

from filelock import FileLock

from pinfold import cache
from pinfold.errors import ServiceError, UsageError, require
from pinfold.log import logger
from pinfold.specs import Weights

_REFUSALS = (401, 403, 404)


@dataclass(frozen=True)
class Fetched:
    folder: Path
    """Where all the files are, under the names that were asked for."""
    file: Path
    """The weights."""
    sha256: str
    """The hash of `file` as it was read just now."""


def fetch(weights: Weights, default_file: str, also: Sequence[str] = ()) -> Fetched:
    """The weights file and the `also` files on this disk, downloaded only where they are not."""
    file = weights.file or default_file
    names = [file, *also]
    folder = _folder(weights) or _snapshot(weights, names)
    for name in names:
        if not (folder / name).is_file():
            raise UsageError(f'{folder} has no file "{name}"; add it, or correct "name" or "file"')
    try:
        with (folder / file).open("rb") as stream:
            sha256 = hashlib.file_digest(stream, "sha256").hexdigest()
    except OSError as error:
        raise UsageError(f"cannot read {folder / file}: {error.strerror}") from error
    if weights.sha256 not in (None, sha256):
        raise UsageError(
            f"{weights.name}: {file} has the SHA-256 {sha256}, but is pinned to {weights.sha256}. "
            f'If you meant to change the model, update "sha256". If not, check "revision", or '
            f"remove the damaged {(folder / file).resolve()} and get it again"
        )
    return Fetched(folder, folder / file, sha256)


def is_pinned(weights: Weights) -> bool:
    """Whether these weights will be the same bytes on any machine, on any day."""
    return weights.sha256 is not None and (_is_commit(weights.revision) or bool(_folder(weights)))


def _is_commit(revision: str | None) -> bool:
    return re.fullmatch("[0-9a-f]{40}", revision or "") is not None


def _folder(weights: Weights) -> Path | None:
    path = Path(weights.name).expanduser()
    return path.absolute() if weights.name and path.is_dir() else None


def _snapshot(weights: Weights, names: Sequence[str]) -> Path:
    """The folder in Hugging Face's cache that holds `names`, all from one commit."""
    hub = require("huggingface_hub", extra="dense", purpose=f"Downloading {weights.name}")
    revision, announced = weights.revision, False
    # Whoever comes second waits here, and then finds nothing to download or to announce.
    lock = cache.folder("locks") / f"{hashlib.sha256(weights.name.encode()).hexdigest()}.lock"
    with FileLock(lock), _quiet():
        for name in names:
            with _explained(weights, name):
                path = _is_commit(revision) and hub.try_to_load_from_cache(
                    weights.name, name, revision=revision
                )
                if not isinstance(path, str):
                    plan = hub.hf_hub_download(weights.name, name, revision=revision, dry_run=True)
                    if plan.will_download and not announced:
                        logger.info(f"Downloading {weights.name}")
                        announced = True
                    path = hub.hf_hub_download(weights.name, name, revision=revision)
            folder = Path(path).parents[len(PurePosixPath(name).parts) - 1]
            # A snapshot is named for its commit. A branch could move between two files.
            revision = folder.name
    return folder


@contextmanager
def _quiet() -> Iterator[None]:
    """No telemetry, retry logs or advice about tokens. The bar shows on a terminal alone."""
    from huggingface_hub import constants
    from huggingface_hub.utils import logging

    constants.HF_HUB_DISABLE_TELEMETRY = True
    level = logging.get_verbosity()
    logging.set_verbosity(CRITICAL)
    try:
        yield
    finally:
        logging.set_verbosity(level)


@contextmanager
def _explained(weights: Weights, file: str) -> Iterator[None]:
    """Sort the hub's failures into those that the user can mend and those to wait out."""
    from huggingface_hub import errors

    name, revision = weights.name, weights.revision or "main"
    try:
        yield
    except errors.HFValidationError as error:
        raise UsageError(
            f'"{name}" is neither a folder nor a Hugging Face repository such as OWNER/MODEL; '
            f'correct "name"'
        ) from error
    except errors.RevisionNotFoundError as error:
        raise UsageError(f'{name} has no revision "{revision}"; correct "revision"') from error
    except errors.RemoteEntryNotFoundError as error:
        raise UsageError(f'{name} has no file "{file}" at {revision}; correct "file"') from error
    except Exception as error:
        # The hub wraps some refusals as if they were a lost connection.
        cause = error.__cause__ if isinstance(error, errors.LocalEntryNotFoundError) else error
        if isinstance(cause, errors.HfHubHTTPError) and cause.response.status_code in _REFUSALS:
            raise UsageError(
                f"{name} is not a folder, and Hugging Face has no {file} of it at {revision} that "
                f'you may read; check "name" and "revision", or set HF_TOKEN if it is private'
            ) from error
        raise ServiceError(
            f"could not download {file} of {name} from Hugging Face: {cause or error}. "
            f'Try again, or set "name" to a folder that holds the model'
        ) from error
