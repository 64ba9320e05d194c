"""Refuses requests that S3 would refuse. On its own, moto accepts any keys, or none."""

import hmac
import re
from collections.abc import Callable
from typing import NamedTuple
from urllib.parse import parse_qsl, quote

from botocore.auth import S3SigV4Auth
from botocore.awsrequest import AWSRequest
from botocore.credentials import Credentials
from werkzeug import Request

_AUTHORIZATION = re.compile(
    r"AWS4-HMAC-SHA256 Credential=(?P<access_key>[^/]*)/\d+/(?P<region>[^/]*)/(?P<service>s3|sts)"
    r"/aws4_request, ?SignedHeaders=(?P<headers>[^,]*), ?Signature=(?P<signature>[0-9a-f]+)"
)


class Account(NamedTuple):
    secret_key: str
    session_token: str = ""
    has_expired: bool = False


def service_of(request: Request) -> str:
    claim = _AUTHORIZATION.fullmatch(request.headers.get("Authorization", ""))
    return claim["service"] if claim else "s3"


def refusal(request: Request, account_of: Callable[[str], Account | None]) -> str | None:
    """S3's error code for this request, if it deserves one."""
    claim = _AUTHORIZATION.fullmatch(request.headers.get("Authorization", ""))
    if claim is None:
        return "AccessDenied"
    account = account_of(claim["access_key"])
    if account is None or request.headers.get("X-Amz-Security-Token", "") != account.session_token:
        return "InvalidAccessKeyId"
    if account.has_expired:
        return "ExpiredToken"
    signed = AWSRequest(
        method=request.method,
        url=f"http://{request.host}{quote(request.path)}",
        params=dict(parse_qsl(request.query_string.decode(), keep_blank_values=True)),
        headers={name: request.headers.get(name, "") for name in claim["headers"].split(";")},
        # Only S3's clients put the body's hash in a header.
        data=request.get_data() if claim["service"] == "sts" else None,
    )
    signed.context["timestamp"] = request.headers.get("X-Amz-Date", "")
    credentials = Credentials(claim["access_key"], account.secret_key)
    signer = S3SigV4Auth(credentials, claim["service"], claim["region"])
    text = signer.string_to_sign(signed, signer.canonical_request(signed))
    if not hmac.compare_digest(signer.signature(text, signed), claim["signature"]):
        return "SignatureDoesNotMatch"
    return None
