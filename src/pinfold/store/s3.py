"""A store in an S3 bucket, reached as DVC reaches its remote."""

import io
from collections.abc import Iterator, Mapping
from contextlib import closing, contextmanager
from datetime import datetime
from email.utils import parsedate_to_datetime
from pathlib import Path
from typing import TYPE_CHECKING, Any

import boto3
import botocore.session
from boto3.exceptions import Boto3Error
from botocore import exceptions
from botocore.config import Config

from pinfold import hashes
from pinfold.errors import ServiceError, UsageError
from pinfold.store.backend import ListEntry, Missing

if TYPE_CHECKING:
    from mypy_boto3_s3 import S3Client

_MULTIPART_BYTES = 256 << 20
_ATTEMPTS = 4
_PUT_ARGS = {"acl": "ACL", "sse": "ServerSideEncryption", "sse_kms_key_id": "SSEKMSKeyId"}
_DENIALS = ("403", "AccessDenied", "ExpiredToken", "InvalidAccessKeyId", "SignatureDoesNotMatch")


def _split_url(url: str) -> tuple[str, str]:
    bucket, _, key = url.removeprefix("s3://").partition("/")
    return bucket, key


def _client(options: Mapping[str, Any]) -> "S3Client":
    core = botocore.session.Session(profile=options.get("profile"))
    for option, variable in ("credentialpath", "credentials_file"), ("configpath", "config_file"):
        if option in options:
            core.set_config_variable(variable, options[option])
    return boto3.Session(botocore_session=core).client(
        "s3",
        endpoint_url=options.get("endpointurl"),
        region_name=options.get("region"),
        aws_access_key_id=options.get("access_key_id"),
        aws_secret_access_key=options.get("secret_access_key"),
        aws_session_token=options.get("session_token"),
        use_ssl=options.get("use_ssl", True),
        verify=options.get("ssl_verify"),
        config=Config(
            connect_timeout=options.get("connect_timeout", 5),
            read_timeout=options.get("read_timeout", 30),
            retries={"mode": "standard", "total_max_attempts": _ATTEMPTS},
            max_pool_connections=32,
            # Some compatible stores refuse boto3's own checksums, and all is hashed here anyway.
            request_checksum_calculation="when_required",
            response_checksum_validation="when_required",
        ),
    )


def _code(error: exceptions.ClientError) -> str:
    return str(error.response.get("Error", {}).get("Code"))


class S3Backend:
    def __init__(self, url: str, options: Mapping[str, Any]) -> None:
        self.url = url.rstrip("/")
        self._bucket, prefix = _split_url(self.url)
        self._prefix = f"{prefix}/" if prefix else ""
        self._endpoint = options.get("endpointurl")
        self._put_args = {to: options[key] for key, to in _PUT_ARGS.items() if key in options}
        with self._wrap_errors():
            self._s3 = _client(options)

    def read(self, key: str) -> Iterator[bytes]:
        received = 0
        with self._wrap_errors():
            for tries_left in reversed(range(_ATTEMPTS)):
                rest: dict[str, Any] = {"Range": f"bytes={received}-"} if received else {}
                try:
                    # The body's own context yields a raw stream, which raises urllib3's errors.
                    with closing(self._s3.get_object(**self._object(key), **rest)["Body"]) as body:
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
                return self._s3.head_object(**self._object(key))["ContentLength"]
            except exceptions.ClientError as error:
                if _code(error) in ("404", "NoSuchKey"):
                    return None
                raise

    def create(self, key: str, content: bytes | Path) -> bool:
        if isinstance(content, Path) and content.stat().st_size > _MULTIPART_BYTES:
            # So large a file is named by its content: a racing writer sends the same bytes.
            if absent := self.size(key) is None:
                self.overwrite(key, content)
            return absent
        with self._wrap_errors():
            for _ in range(_ATTEMPTS):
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
        if not source_url.startswith("s3://"):
            return False
        bucket, source = _split_url(source_url)
        # An ETag that is not the MD5 means damage, or only a multipart upload. Either way
        # the copy is refused, and the caller uploads bytes that it has checked.
        condition: dict[str, Any] = {"CopySourceIfMatch": f'"{md5}"'}
        arguments = self._object(key) | self._put_args | condition
        try:
            self._s3.copy_object(CopySource={"Bucket": bucket, "Key": source}, **arguments)
        except (exceptions.ClientError, exceptions.BotoCoreError):
            return False
        return True

    def overwrite(self, key: str, content: bytes | Path) -> None:
        with self._wrap_errors():
            if isinstance(content, bytes):
                self._put(key, content)
            else:
                self._s3.upload_file(str(content), **self._object(key), ExtraArgs=self._put_args)

    def delete(self, key: str) -> None:
        with self._wrap_errors():
            self._s3.delete_object(**self._object(key))

    def now(self) -> datetime:
        with self._wrap_errors():
            found = self._s3.list_objects_v2(Bucket=self._bucket, Prefix=self._prefix, MaxKeys=1)
            return parsedate_to_datetime(found["ResponseMetadata"]["HTTPHeaders"]["date"])

    def list(self, prefix: str, *, page: int = 1000) -> Iterator[ListEntry]:
        where: dict[str, Any] = {"Bucket": self._bucket, "Prefix": self._prefix + prefix}
        with self._wrap_errors():
            paginator = self._s3.get_paginator("list_objects_v2")
            for found in paginator.paginate(**where, PaginationConfig={"PageSize": page}):
                for entry in found.get("Contents", ()):
                    key = entry["Key"].removeprefix(self._prefix)
                    yield ListEntry(key, entry["Size"], entry["LastModified"])

    def _object(self, key: str) -> dict[str, Any]:
        return {"Bucket": self._bucket, "Key": self._prefix + key}

    def _put(self, key: str, content: bytes | Path, **condition: Any) -> None:
        with io.BytesIO(content) if isinstance(content, bytes) else content.open("rb") as body:
            self._s3.put_object(Body=body, **self._object(key), **self._put_args, **condition)

    @contextmanager
    def _wrap_errors(self) -> Iterator[None]:
        place = f"{self.url} at {self._endpoint}" if self._endpoint else self.url
        try:
            yield
        except (exceptions.NoCredentialsError, exceptions.PartialCredentialsError) as error:
            raise UsageError(
                f"no AWS credentials for {place}; set AWS_ACCESS_KEY_ID and "
                "AWS_SECRET_ACCESS_KEY, or AWS_PROFILE, or give the DVC remote a profile"
            ) from error
        except (exceptions.ProfileNotFound, exceptions.ParamValidationError, ValueError) as error:
            raise UsageError(f"cannot use {place}: {error}; check the DVC remote") from error
        except exceptions.ClientError as error:
            answer = f"it answered {_code(error)} to {error.operation_name}"
            denied = f"{answer}; check the AWS credentials, and what they may do in this bucket"
            advice = {
                **dict.fromkeys(_DENIALS, denied),
                "NoSuchBucket": f'the bucket "{self._bucket}" does not exist; create it',
                "NotImplemented": "it lacks conditional writes, which Pinfold needs",
            }.get(_code(error), answer)
            raise ServiceError(f"cannot use {place}: {advice}") from error
        except (exceptions.BotoCoreError, Boto3Error) as error:
            raise ServiceError(
                f"cannot reach {place} ({type(error).__name__}); check the network and the "
                "endpoint of the DVC remote"
            ) from error
