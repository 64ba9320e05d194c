"""Serves S3 and STS out of moto. The port is the argument; the keys come in the environment."""

import io
import logging
import sys
from collections.abc import Iterable
from functools import cache
from wsgiref.types import StartResponse, WSGIApplication, WSGIEnvironment

from migration_assets.sandbox.children.lifeline import exit_with_parent


def serve(port: int) -> None:
    from moto.moto_server.werkzeug_app import create_backend_app
    from werkzeug import Request, Response
    from werkzeug.serving import make_server

    from migration_assets.sandbox.children.accounts import account_of, role_refusal
    from migration_assets.sandbox.children.signatures import refusal, service_of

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
