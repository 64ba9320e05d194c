"""Refuses requests that S3 would refuse. On its own, moto accepts any keys, or none."""

import hmac
import re
from collections.abc import Iterable
from urllib.parse import parse_qsl, quote
from wsgiref.types import StartResponse, WSGIApplication, WSGIEnvironment

from botocore.auth import S3SigV4Auth
from botocore.awsrequest import AWSRequest
from botocore.credentials import Credentials
from werkzeug import Request, Response

_AUTHORIZATION = re.compile(
    r"AWS4-HMAC-SHA256 Credential=(?P<access_key>[^/]*)/\d+/(?P<region>[^/]*)/s3/aws4_request, ?"
    r"SignedHeaders=(?P<headers>[^,]*), ?Signature=(?P<signature>[0-9a-f]+)"
)


def require_signature(app: WSGIApplication, access_key: str, secret_key: str) -> WSGIApplication:
    credentials = Credentials(access_key, secret_key)

    def guarded(environ: WSGIEnvironment, start_response: StartResponse) -> Iterable[bytes]:
        code = _refusal(Request(environ, populate_request=False, shallow=True), credentials)
        if code is None:
            return app(environ, start_response)
        error = f"<Error><Code>{code}</Code><Message>{code}</Message></Error>"
        return Response(error, 403, mimetype="application/xml")(environ, start_response)

    return guarded


def _refusal(request: Request, credentials: Credentials) -> str | None:
    """S3's error code for this request, if it deserves one."""
    claim = _AUTHORIZATION.fullmatch(request.headers.get("Authorization", ""))
    if claim is None:
        return "AccessDenied"
    if claim["access_key"] != credentials.access_key:
        return "InvalidAccessKeyId"
    signed = AWSRequest(
        method=request.method,
        url=f"http://{request.host}{quote(request.path)}",
        params=dict(parse_qsl(request.query_string.decode(), keep_blank_values=True)),
        headers={name: request.headers.get(name, "") for name in claim["headers"].split(";")},
    )
    signed.context["timestamp"] = request.headers.get("X-Amz-Date", "")
    signer = S3SigV4Auth(credentials, "s3", claim["region"])
    text = signer.string_to_sign(signed, signer.canonical_request(signed))
    if not hmac.compare_digest(signer.signature(text, signed), claim["signature"]):
        return "SignatureDoesNotMatch"
    return None
