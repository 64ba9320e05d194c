"""Serves S3 and STS out of moto, and refuses the requests that S3 would refuse."""

import hmac
import io
import logging
import os
import re
import sys
from collections.abc import Callable, Iterable, Mapping
from functools import cache
from typing import NamedTuple
from urllib.parse import parse_qsl, quote
from wsgiref.types import StartResponse, WSGIApplication, WSGIEnvironment

from botocore.auth import S3SigV4Auth
from botocore.awsrequest import AWSRequest
from botocore.credentials import Credentials
from moto.core.models import DEFAULT_ACCOUNT_ID
from moto.core.utils import utcnow
from werkzeug import Request, Response

from migration_assets.sandbox.children.lifeline import exit_with_parent

_AUTHORIZATION = re.compile(
    r"AWS4-HMAC-SHA256 Credential=(?P<access_key>[^/]*)/\d+/(?P<region>[^/]*)/(?P<service>s3|sts)"
    r"/aws4_request, ?SignedHeaders=(?P<headers>[^,]*), ?Signature=(?P<signature>[0-9a-f]+)"
)


class Account(NamedTuple):
    """The secrets that go with an access key."""

    secret_key: str
    session_token: str = ""
    has_expired: bool = False


def service_of(request: Request) -> str:
    """Returns the AWS service that a request is signed for."""
    header = _AUTHORIZATION.fullmatch(request.headers.get("Authorization", ""))
    return header["service"] if header else "s3"


def refusal(request: Request, account_of: Callable[[str], Account | None]) -> str | None:
    """Returns S3's error code for this request, if it deserves one."""
    header = _AUTHORIZATION.fullmatch(request.headers.get("Authorization", ""))
    if header is None:
        return "AccessDenied"
    account = account_of(header["access_key"])
    if account is None or request.headers.get("X-Amz-Security-Token", "") != account.session_token:
        return "InvalidAccessKeyId"
    if account.has_expired:
        return "ExpiredToken"
    signed = AWSRequest(
        method=request.method,
        url=f"http://{request.host}{quote(request.path)}",
        params=dict(parse_qsl(request.query_string.decode(), keep_blank_values=True)),
        headers={name: request.headers.get(name, "") for name in header["headers"].split(";")},
        # Only S3's clients put the body's hash in a header.
        data=request.get_data() if header["service"] == "sts" else None,
    )
    signed.context["timestamp"] = request.headers.get("X-Amz-Date", "")
    credentials = Credentials(header["access_key"], account.secret_key)
    signer = S3SigV4Auth(credentials, header["service"], header["region"])
    text = signer.string_to_sign(signed, signer.canonical_request(signed))
    if not hmac.compare_digest(signer.signature(text, signed), header["signature"]):
        return "SignatureDoesNotMatch"
    return None


def account_of(access_key: str) -> Account | None:
    """Finds the server's own account, or a session that its STS issued."""
    if access_key == os.environ["SANDBOX_ACCESS_KEY"]:
        return Account(os.environ["SANDBOX_SECRET_KEY"])
    from moto.sts.models import sts_backends

    session = sts_backends[DEFAULT_ACCOUNT_ID]["aws"].get_assumed_role_from_access_key(access_key)
    if session is None:
        return None
    return Account(session.secret_access_key, session.session_token, session.expiration <= utcnow())


def role_refusal(call: Mapping[str, str]) -> str | None:
    """Returns an error code unless the call names the one role and its external id."""
    trusted = (os.environ["SANDBOX_ROLE_ARN"], os.environ["SANDBOX_EXTERNAL_ID"])
    return None if (call.get("RoleArn"), call.get("ExternalId")) == trusted else "AccessDenied"


def serve(port: int) -> None:
    """Serves S3 and STS on loopback until the process is killed."""
    from moto.moto_server.werkzeug_app import create_backend_app
    from werkzeug.serving import make_server

    # These two alone: moto's full server also offers an open admin API and every other service.
    backend = cache(create_backend_app)

    def app(environ: WSGIEnvironment, start_response: StartResponse) -> Iterable[bytes]:
        request = Request(environ, populate_request=False)
        service, code = service_of(request), refusal(request, account_of)
        if service == "sts":
            environ["wsgi.input"] = io.BytesIO(request.get_data())
            code = code or role_refusal(request.form)
        answer: WSGIApplication = backend(service)
        if code:
            error = f"<Error><Code>{code}</Code><Message>{code}</Message></Error>"
            body = f"<ErrorResponse>{error}</ErrorResponse>" if service == "sts" else error
            answer = Response(body, 400 if code == "ExpiredToken" else 403, mimetype="text/xml")
        return answer(environ, start_response)

    logging.getLogger("werkzeug").setLevel(logging.ERROR)
    backend("s3")
    make_server("127.0.0.1", port, app, threaded=True).serve_forever()


if __name__ == "__main__":
    exit_with_parent()
    serve(int(sys.argv[1]))
