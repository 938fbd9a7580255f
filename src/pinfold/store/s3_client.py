"""A boto3 client and its request arguments, made from the options of a DVC remote."""

import base64
import binascii
import hashlib
import random
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

import boto3
import botocore.session
from botocore.config import Config

from pinfold import hashes
from pinfold.log import logger

if TYPE_CHECKING:
    from mypy_boto3_s3 import S3Client

ATTEMPTS = 4
CONNECTIONS = 64
_THROTTLED_ATTEMPTS = 8
_FILES = {"credentialpath": "credentials_file", "configpath": "config_file"}
_WRITE_ARGUMENTS = {
    "acl": "ACL",
    "grant_read": "GrantRead",
    "grant_read_acp": "GrantReadACP",
    "grant_write_acp": "GrantWriteACP",
    "grant_full_control": "GrantFullControl",
    "sse": "ServerSideEncryption",
    "sse_kms_key_id": "SSEKMSKeyId",
}


def is_directory_bucket(bucket: str) -> bool:
    return bucket.endswith("--x-s3")


def connect(bucket: str, options: Mapping[str, Any]) -> "S3Client":
    core = botocore.session.Session(profile=options.get("profile"))
    for option in _FILES.keys() & options.keys():
        if Path(options[option]).expanduser().is_file():
            core.set_config_variable(_FILES[option], options[option])
        else:
            logger.warning(f"{option} {options[option]} does not exist; using this machine's own")
    client = boto3.Session(botocore_session=core).client(
        "s3",
        endpoint_url=options.get("endpointurl"),
        region_name=options.get("region"),
        aws_access_key_id=options.get("access_key_id"),
        aws_secret_access_key=options.get("secret_access_key"),
        aws_session_token=options.get("session_token"),
        use_ssl=options.get("use_ssl", True),
        verify=options.get("ssl_verify"),
        config=Config(
            signature_version=botocore.UNSIGNED if options.get("allow_anonymous_login") else None,
            connect_timeout=options.get("connect_timeout", 5),
            read_timeout=options.get("read_timeout", 30),
            retries={"mode": "standard", "total_max_attempts": ATTEMPTS},
            max_pool_connections=CONNECTIONS,
            # Some compatible stores refuse boto3's own checksums, and all is hashed here anyway.
            request_checksum_calculation="when_required",
            response_checksum_validation="when_required",
        ),
    )
    # The stubs know no handler that returns a value.
    client.meta.events.register("needs-retry.s3", _delay_after_429)  # type: ignore[arg-type]
    if not is_directory_bucket(bucket):  # Those take no MD5, and have no Object Lock.
        for operation in "PutObject", "UploadPart", "DeleteObjects":
            client.meta.events.register(f"before-call.s3.{operation}", _add_content_md5)
    return client


def write_arguments(options: Mapping[str, Any]) -> dict[str, Any]:
    """The encryption and access of each new object. Raises `ValueError`."""
    if grants := [name for name in options if name.startswith("grant_") and "acl" in options]:
        raise ValueError(f"acl and {grants[0]} exclude each other")
    arguments = {to: options[name] for name, to in _WRITE_ARGUMENTS.items() if name in options}
    return arguments | customer_key_arguments(options)


def customer_key_arguments(options: Mapping[str, Any]) -> dict[str, Any]:
    """What every read and write sends under SSE-C. Raises `ValueError`."""
    if "sse_customer_key" not in options:
        return {}
    if "sse_kms_key_id" in options:
        raise ValueError("sse_customer_key and sse_kms_key_id exclude each other")
    try:
        key = base64.b64decode(options["sse_customer_key"])
    except binascii.Error:
        raise ValueError("sse_customer_key is not in base64") from None
    algorithm = options.get("sse_customer_algorithm", "AES256")
    return {"SSECustomerAlgorithm": algorithm, "SSECustomerKey": key}


def _add_content_md5(params: dict[str, Any], **_: object) -> None:
    """Object Lock refuses a write with no checksum, and this is the one that all stores know."""
    body, md5 = params["body"], hashlib.md5(usedforsecurity=False)
    if isinstance(body, bytes):
        md5.update(body)
    else:
        start = body.tell()
        while chunk := body.read(hashes.CHUNK):
            md5.update(chunk)
        body.seek(start)
    params["headers"]["Content-MD5"] = base64.b64encode(md5.digest()).decode()


def _delay_after_429(response: Any, attempts: int, **_: object) -> float | None:
    """boto3 does not retry a 429, which is R2's answer to two writes of a key in one second."""
    if not response or response[0].status_code != 429 or attempts >= _THROTTLED_ATTEMPTS:
        return None
    asked = response[0].headers.get("Retry-After", "")
    return (min(int(asked), 20) if asked.isdigit() else 1) * random.uniform(1, 2)
