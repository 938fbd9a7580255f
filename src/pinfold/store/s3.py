"""A store in an S3 bucket, reached as DVC reaches its remote."""

import io
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager, suppress
from datetime import datetime
from email.utils import parsedate_to_datetime
from pathlib import Path
from typing import Any

from boto3.exceptions import Boto3Error
from boto3.s3.transfer import TransferConfig
from botocore import exceptions

from pinfold import hashes
from pinfold.errors import PinfoldError, ServiceError, UsageError
from pinfold.log import logger
from pinfold.store import s3_client
from pinfold.store.backend import DELETE_BATCH, ListEntry, Missing
from pinfold.store.s3_client import ATTEMPTS

_MULTIPART_BYTES = 256 << 20
_DENIALS = ("403", "AccessDenied", "ExpiredToken", "InvalidAccessKeyId", "SignatureDoesNotMatch")
_NO_LOGIN = (exceptions.SSOError, exceptions.TokenRetrievalError)
_UNREACHABLE = (exceptions.ConnectionError, exceptions.HTTPClientError)


def _split_url(url: str) -> tuple[str, str]:
    bucket, _, key = url.removeprefix("s3://").partition("/")
    return bucket, key


def _code(error: exceptions.ClientError) -> str:
    return str(error.response.get("Error", {}).get("Code"))


def _status(error: exceptions.ClientError) -> int | None:
    return error.response.get("ResponseMetadata", {}).get("HTTPStatusCode")


class S3Backend:
    def __init__(self, url: str, options: Mapping[str, Any]) -> None:
        self.url = url.rstrip("/")
        self._bucket, prefix = _split_url(self.url)
        self._prefix = f"{prefix}/" if prefix else ""
        endpoint = options.get("endpointurl")
        self._place = f"{self.url} at {endpoint}" if endpoint else self.url
        self._jobs = max(options.get("jobs", s3_client.CONNECTIONS), 1)
        self._slots = threading.Semaphore(self._jobs)
        self._warned_of_versions = False
        with self._wrap_errors():
            self._put_args = s3_client.write_arguments(options)
            self._customer_key = s3_client.customer_key_arguments(options)
            self._s3 = s3_client.connect(self._bucket, options)

    def read(self, key: str) -> Iterator[bytes]:
        received = 0
        with self._wrap_errors():
            for tries_left in reversed(range(ATTEMPTS)):
                rest: dict[str, Any] = {"Range": f"bytes={received}-"} if received else {}
                try:
                    # The body's own context yields a raw stream, which raises urllib3's errors.
                    with closing(self._fetch(self._s3.get_object, key, **rest)["Body"]) as body:
                        while chunk := body.read(hashes.CHUNK):
                            received += len(chunk)
                            yield chunk
                    return
                except self._s3.exceptions.NoSuchKey:
                    raise Missing(key) from None
                except (
                    exceptions.ResponseStreamingError,
                    exceptions.IncompleteReadError,
                    exceptions.ReadTimeoutError,
                ):
                    # boto3 retries a request, but not a body that breaks off.
                    if not tries_left:
                        raise

    def size(self, key: str) -> int | None:
        with self._wrap_errors():
            try:
                return int(self._fetch(self._s3.head_object, key)["ContentLength"])
            except exceptions.ClientError as error:
                if _code(error) in ("404", "NoSuchKey"):
                    return None
                if _status(error) in (400, 403):
                    # The answer to a HEAD has no body, so a GET has to fetch the reason.
                    self._fetch(self._s3.get_object, key, Range="bytes=0-0")["Body"].close()
                raise

    def create(self, key: str, content: bytes | Path) -> bool:
        if isinstance(content, Path) and content.stat().st_size > _MULTIPART_BYTES:
            # So large a file is named by its content: a racing writer sends the same bytes.
            if absent := self.size(key) is None:
                self.overwrite(key, content)
            return absent
        with self._wrap_errors():
            for _ in range(ATTEMPTS):
                try:
                    self._put(key, content, IfNoneMatch="*")
                    return True
                except exceptions.ClientError as error:
                    if _code(error) == "PreconditionFailed":
                        return False
                    if _code(error) != "ConditionalRequestConflict":
                        raise
        raise ServiceError(f"{self.url} kept reporting a conflict over {key}; try again")

    def copy(self, key: str, source_url: str, md5: str) -> bool:
        # Under a customer's key, no ETag is an MD5.
        if self._customer_key or not source_url.startswith("s3://"):
            return False
        bucket, source = _split_url(source_url)
        # An ETag that is not the MD5 means damage, or only a multipart upload. Either way
        # the copy is refused, and the caller uploads bytes that it has checked.
        condition: dict[str, Any] = {"CopySourceIfMatch": f'"{md5}"'}
        arguments = self._object(key) | self._put_args | condition
        try:
            with self._slots:
                self._s3.copy_object(CopySource={"Bucket": bucket, "Key": source}, **arguments)
        except (exceptions.ClientError, exceptions.BotoCoreError):
            return False
        return True

    def overwrite(self, key: str, content: bytes | Path) -> None:
        with self._wrap_errors():
            if isinstance(content, bytes):
                self._put(key, content)
            else:
                self._s3.upload_file(
                    str(content),
                    **self._object(key),
                    ExtraArgs=dict(self._put_args),
                    Config=TransferConfig(max_concurrency=min(self._jobs, 10)),
                )

    def delete(self, key: str) -> None:
        with self._wrap_errors(), self._slots:
            self._s3.delete_object(**self._object(key))

    def now(self) -> datetime:
        with self._wrap_errors():
            found = self._s3.list_objects_v2(Bucket=self._bucket, Prefix=self._prefix, MaxKeys=1)
            return parsedate_to_datetime(found["ResponseMetadata"]["HTTPHeaders"]["date"])

    def delete_many(self, keys: Sequence[str]) -> None:
        for first in range(0, len(keys), DELETE_BATCH):
            batch: Any = [{"Key": self._prefix + key} for key in keys[first : first + DELETE_BATCH]]
            with self._wrap_errors(), self._slots:
                answer = self._s3.delete_objects(Bucket=self._bucket, Delete={"Objects": batch})
                if refused := answer.get("Errors"):
                    failure: Any = {"Error": refused[0]}
                    raise exceptions.ClientError(failure, f"deleting {refused[0].get('Key')}")
            versioned = any(each.get("DeleteMarker") for each in answer.get("Deleted", ()))
            if versioned and not self._warned_of_versions:
                self._warned_of_versions = True
                logger.warning(
                    f'the bucket "{self._bucket}" has versioning, so it keeps what was deleted '
                    "until a lifecycle rule expires its noncurrent versions"
                )

    def list(self, prefix: str, *, page: int = 1000) -> Iterator[ListEntry]:
        with self._wrap_errors():
            if s3_client.is_directory_bucket(self._bucket):
                yield from sorted(self._list_directory(self._prefix + prefix))
            else:
                for found in self._pages(Prefix=self._prefix + prefix, MaxKeys=page):
                    yield from self._entries(found, self._prefix + prefix)

    def _list_directory(self, prefix: str) -> Iterator[ListEntry]:
        """A directory bucket lists in no order, and only by a prefix that ends in a slash."""
        folder = prefix[: prefix.rfind("/") + 1]
        one_level = {} if folder == prefix else {"Delimiter": "/"}
        for found in self._pages(Prefix=folder, **one_level):
            yield from self._entries(found, prefix)
            for inner in found.get("CommonPrefixes", ()):
                if inner["Prefix"].startswith(prefix):
                    yield from self._list_directory(inner["Prefix"])

    def _pages(self, **arguments: Any) -> Iterator[Mapping[str, Any]]:
        while True:
            with self._slots:
                found = self._s3.list_objects_v2(Bucket=self._bucket, **arguments)
            yield found
            if not found.get("IsTruncated"):
                return
            arguments["ContinuationToken"] = found["NextContinuationToken"]

    def _entries(self, found: Mapping[str, Any], prefix: str) -> Iterator[ListEntry]:
        for entry in found.get("Contents", ()):
            if entry["Key"].startswith(prefix):
                key = entry["Key"].removeprefix(self._prefix)
                yield ListEntry(key, entry["Size"], entry["LastModified"])

    def _object(self, key: str) -> dict[str, Any]:
        return {"Bucket": self._bucket, "Key": self._prefix + key}

    def _fetch(self, request: Callable[..., Any], key: str, **more: Any) -> Any:
        with self._slots:
            try:
                return request(**self._object(key), **self._customer_key, **more)
            except exceptions.ClientError as error:
                # S3 refuses a key for an object that has none: an input, or an earlier run.
                if self._customer_key and _status(error) == 400:
                    with suppress(exceptions.ClientError):
                        return request(**self._object(key), **more)
                raise

    def _put(self, key: str, content: bytes | Path, **condition: Any) -> None:
        source = io.BytesIO(content) if isinstance(content, bytes) else content.open("rb")
        with source as body, self._slots:
            self._s3.put_object(Body=body, **self._object(key), **self._put_args, **condition)

    @contextmanager
    def _wrap_errors(self) -> Iterator[None]:
        try:
            yield
        except (exceptions.ClientError, exceptions.BotoCoreError, Boto3Error, ValueError) as error:
            raise self._explain(error) from error

    def _explain(self, error: BaseException) -> PinfoldError:
        """Pinfold's error for one of boto3's, with what S3 or the SDK itself said."""
        if isinstance(error, Boto3Error) and error.__context__:  # An upload wraps its cause.
            error = error.__context__
        place = self._place
        if isinstance(error, exceptions.ClientError):
            return ServiceError(f"cannot use {place}: {self._describe_answer(error)}")
        if isinstance(error, exceptions.NoCredentialsError | exceptions.PartialCredentialsError):
            return UsageError(
                f"no AWS credentials for {place}; set AWS_ACCESS_KEY_ID and "
                "AWS_SECRET_ACCESS_KEY, or AWS_PROFILE, or give the DVC remote a profile"
            )
        if isinstance(error, _NO_LOGIN):
            return UsageError(f"cannot use {place}: {error}; log in: aws sso login")
        if isinstance(error, exceptions.SSLError):
            return ServiceError(f"cannot reach {place}: {error}; check the remote's ssl_verify")
        if isinstance(error, _UNREACHABLE):
            return ServiceError(
                f"cannot reach {place}: {error}; check the network and the endpoint of the "
                "DVC remote"
            )
        if isinstance(
            error, exceptions.ProfileNotFound | exceptions.ParamValidationError | ValueError
        ):
            return UsageError(f"cannot use {place}: {error}; check the DVC remote")
        return ServiceError(f"cannot use {place}: {error}")

    def _describe_answer(self, error: exceptions.ClientError) -> str:
        answer = f"it answered {_code(error)} to {error.operation_name}"
        if said := error.response.get("Error", {}).get("Message"):
            answer += f' ("{said}")'
        advice = {
            **dict.fromkeys(_DENIALS, "check the AWS credentials, and what they may do here"),
            "NoSuchBucket": f'the bucket "{self._bucket}" does not exist; create it',
            "NotImplemented": "it may lack conditional writes, which Pinfold needs",
        }.get(_code(error))
        return f"{answer}; {advice}" if advice else answer
