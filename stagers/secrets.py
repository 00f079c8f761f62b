"""Reading secrets from their files, and keeping them out of messages."""

import base64
import contextlib
import json
import re
import time
lazy import configparser

from gapfit.payload.files import masked
from gapfit.payload.units import format_duration
from gapfit.stagers import CredentialError

_SHAPES = re.compile(r"-----BEGIN.*?(-----END[^-]*-----|\Z)|eyJ[\w-]+\.[\w.-]+|[A-Za-z0-9+/]{64,}=*", re.DOTALL)


def scrubbed(said: str, *secrets: str | None) -> str:
    """The end of what a server or program said, on one line, less these secrets and all that looks like a key."""
    for secret in filter(None, secrets):
        said = said.replace(secret, "***")
    return " ".join(masked(_SHAPES.sub("***", said)).split())[-500:]


def read_secret(path: str, noun: str) -> str:
    try:
        with open(path, encoding="utf-8-sig") as file:
            return file.read()
    except OSError as error:
        # A secret that was pasted in place of its file's name must not be repeated.
        raise CredentialError(f"cannot read the {noun} {_SHAPES.sub('***', path)}: {error.strerror}") from None
    except UnicodeError:
        raise CredentialError(f"the {noun} {path} is not UTF-8 text: save it as UTF-8") from None


def read_token(path: str) -> str:
    token = read_secret(path, "token file").strip().removeprefix("Bearer ")
    if not re.fullmatch(r"[\w.~+/=:%|-]+", token, re.ASCII):
        raise CredentialError(f"the token file {path} must hold one token and nothing else: write it again")
    with contextlib.suppress(ValueError, LookupError, TypeError):  # only a JWT says when it ends
        claims = json.loads(base64.urlsafe_b64decode(token.split(".")[1] + "=="))
        if (ago := time.time() - claims["exp"]) >= 0:
            raise CredentialError(f"the token in {path} expired {format_duration(ago)} ago: put a new one there")
    return token


def read_keys(path: str, profile: str) -> tuple[str, str, str | None]:
    """The access key, secret key and session token, from a file in the format of ~/.aws/credentials."""
    parser = configparser.ConfigParser(interpolation=None, inline_comment_prefixes="#")
    try:
        parser.read_string("\n".join(map(str.strip, read_secret(path, "S3 key file").splitlines())))
        keys = parser[profile]
        found = keys["aws_access_key_id"], keys["aws_secret_access_key"], keys.get("aws_session_token")
        if all(re.fullmatch(r"[!#-&(-~]+", key) for key in found if key is not None):
            return found
    except configparser.Error, KeyError:  # their messages quote the file
        pass
    lines = f"`[{profile}]`, `aws_access_key_id = KEY` and `aws_secret_access_key = SECRET`"
    raise CredentialError(f"the S3 key file {path} needs the lines {lines}, once each and without quotes")
