"""s3://BUCKET/KEY."""

import base64
import contextlib
import functools
import hashlib
import os
import re
import tempfile
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import botocore.session
from botocore import UNSIGNED, exceptions
from botocore.config import Config

from gapfit.stagers import CredentialError, MissingError, PassingError, StagingError
from gapfit.stagers.base import CHUNK, TIMEOUT, Entry, Reading, Stager, Upload
from gapfit.stagers.credentials import Credentials
from gapfit.stagers.credentials_settings import S3
from gapfit.stagers.secrets import read_keys, scrubbed

_PART, _MOST_PARTS = 8 << 20, 10_000
_CONFIG = Config(
    connect_timeout=TIMEOUT,
    read_timeout=TIMEOUT,
    retries={"total_max_attempts": 1},
    max_pool_connections=256,
    defaults_mode="standard",  # "auto" would ask the cloud's metadata service where we are
    request_checksum_calculation="when_required",  # few servers but Amazon's take its newer checksums
    response_checksum_validation="when_required",
)
_PASSING = (
    *(exceptions.ConnectionError, exceptions.HTTPClientError),
    *(exceptions.IncompleteReadError, exceptions.ResponseStreamingError),
)


@contextlib.contextmanager
def _translated() -> Iterator[None]:
    try:
        yield
    except exceptions.ClientError as error:
        status, code = error.response["ResponseMetadata"]["HTTPStatusCode"], error.response["Error"].get("Code")
        said = scrubbed(f"the server answered {status} ({code}): {error.response['Error'].get('Message')}")
        if status in (401, 403) or code in ("ExpiredToken", "InvalidToken"):
            raise CredentialError(said) from None
        passing = status >= 500 or status in (408, 429) or code in ("RequestTimeout", "BadDigest")
        raise (MissingError if status == 404 else PassingError if passing else StagingError)(said) from None
    except exceptions.BotoCoreError as error:
        passing = isinstance(error, _PASSING) and not isinstance(error, exceptions.SSLError)
        raise (PassingError if passing else StagingError)(scrubbed(str(error))) from None


def _entry(reply: dict[str, Any], size: int) -> Entry:
    """The tag is the MD5, unless the object came in parts or is encrypted with a key of its own."""
    tag = reply.get("ETag", "").strip('"')
    summed = re.fullmatch("[0-9a-f]{32}", tag) and reply.get("ServerSideEncryption", "AES256") == "AES256"
    return Entry(size, tag or None, f"md5:{tag}" if summed else None)


def _chunks(body: Any) -> Iterator[bytes]:
    with _translated():
        yield from body.iter_chunks(CHUNK)


def _parts(upload: Upload, size: int) -> Iterator[dict[str, Any]]:
    """The server checks each by its MD5."""

    def part(body: bytearray) -> dict[str, Any]:
        return {
            "Body": body,
            "ContentMD5": base64.b64encode(hashlib.md5(body, usedforsecurity=False).digest()).decode(),
        }

    held = bytearray()
    for chunk in upload.chunks():
        held += chunk
        while len(held) > size:
            yield part(held[:size])
            del held[:size]
    yield part(held)


@functools.cache
def _bundle(folder: str) -> str:
    """botocore takes authorities only as one file. It has no name, since a launcher outlasts files in /tmp."""
    with tempfile.TemporaryFile() as bundle:
        bundle.write(b"\n".join(path.read_bytes() for path in Path(folder).glob("*.[0-9]") if path.is_file()))
        return f"/proc/self/fd/{os.dup(bundle.fileno())}"


class S3Stager(Stager):
    atomic = True

    def __init__(self, credentials: Credentials) -> None:
        super().__init__(credentials)
        self._clients: dict[int, tuple[object, Any]] = {}
        self._lock = threading.Lock()

    def _connect(self, entry: S3 | None, keys: tuple[str, str, str | None] | None) -> Any:
        session, config = botocore.session.Session(), _CONFIG
        if keys:
            session.set_credentials(*keys)
        elif entry is None:
            for provider in ("iam-role", "container-role", "assume-role"):  # each can ask a metadata address
                session.get_component("credential_provider").remove(provider)
        if not (keys or (entry is None and session.get_credentials())):
            config = config.merge(Config(signature_version=UNSIGNED))
        if entry:  # its keys are for its endpoint, whatever the environment says
            config = config.merge(Config(ignore_configured_endpoint_urls=True))
        entry = entry or S3()
        if (trust := entry.trust or self.credentials.settings.trust) and os.path.isdir(trust):
            trust = _bundle(trust)
        return session.create_client("s3", entry.region, endpoint_url=entry.endpoint, verify=trust, config=config)

    def _object(self, url: str) -> tuple[Any, dict[str, str]]:
        """The client for its bucket, and the arguments that name it."""
        bucket, _, key = url.removeprefix("s3://").partition("/")
        entries = [entry for entry in self.credentials.settings.s3 if bucket in entry.buckets or not entry.buckets]
        entry = min(entries, key=lambda entry: not entry.buckets, default=None)
        keys = read_keys(entry.file, entry.profile) if entry and entry.file else None
        with self._lock:
            if id(entry) not in self._clients or self._clients[id(entry)][0] != keys:
                self._clients[id(entry)] = keys, self._connect(entry, keys)
            return self._clients[id(entry)][1], {"Bucket": bucket, "Key": key}

    @_translated()
    def stat(self, url: str) -> Entry:
        client, name = self._object(url)
        if url.endswith("/"):
            return Entry(folder=True)
        reply = client.head_object(**name)
        return _entry(reply, reply["ContentLength"])

    @contextlib.contextmanager
    def read(self, url: str, offset: int) -> Iterator[Reading]:
        if offset and offset >= (self.stat(url).size or 0):  # a range cannot be empty
            offset = 0
        with _translated():
            client, name = self._object(url)
            reply = client.get_object(**name, **({"Range": f"bytes={offset}-"} if offset else {}))
        offset = offset if "ContentRange" in reply else 0
        with contextlib.closing(reply["Body"]) as body:
            yield Reading(_entry(reply, offset + reply["ContentLength"]), offset, _chunks(body))

    @_translated()
    def write(self, url: str, upload: Upload) -> None:
        client, name = self._object(url)
        parts = _parts(upload, max(_PART, upload.size // _MOST_PARTS + 1))
        if upload.size <= _PART:
            client.put_object(**name, **next(parts))
            return
        name["UploadId"] = client.create_multipart_upload(**name)["UploadId"]
        try:
            sent = [
                {"PartNumber": number, "ETag": client.upload_part(**name, PartNumber=number, **part)["ETag"]}
                for number, part in enumerate(parts, 1)
            ]
            client.complete_multipart_upload(**name, MultipartUpload={"Parts": sent})
        except Exception:
            with contextlib.suppress(exceptions.BotoCoreError, exceptions.ClientError):
                client.abort_multipart_upload(**name)  # or its parts stay, and are charged for
            raise

    @_translated()
    def list(self, url: str) -> dict[str, bool]:
        client, name = self._object(url)
        prefix, found = name["Key"], dict[str, bool]()
        for page in client.get_paginator("list_objects_v2").paginate(
            Bucket=name["Bucket"], Prefix=prefix, Delimiter="/"
        ):
            found |= {item["Key"].removeprefix(prefix): False for item in page.get("Contents", ())}
            found |= {item["Prefix"].removeprefix(prefix)[:-1]: True for item in page.get("CommonPrefixes", ())}
        if prefix and not found:
            raise MissingError("no object's name starts with that")
        found.pop("", None)  # the mark of an empty folder
        return found

    @_translated()
    def remove(self, url: str) -> None:
        client, name = self._object(url)
        client.delete_object(**name)


STAGER = S3Stager
