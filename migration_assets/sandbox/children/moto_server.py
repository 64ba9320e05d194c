"""Serves S3 out of moto. The port is the argument; the keys come in the environment."""

import logging
import os
import sys

from migration_assets.sandbox.children.lifeline import exit_with_parent


def serve(port: int) -> None:
    from moto.moto_server.werkzeug_app import create_backend_app
    from werkzeug.serving import make_server

    from migration_assets.sandbox.children.signatures import require_signature

    logging.getLogger("werkzeug").setLevel(logging.ERROR)
    # S3 alone: moto's full server also offers an open admin API and every other AWS service.
    app = require_signature(
        create_backend_app("s3"), os.environ["SANDBOX_ACCESS_KEY"], os.environ["SANDBOX_SECRET_KEY"]
    )
    make_server("127.0.0.1", port, app, threaded=True).serve_forever()


if __name__ == "__main__":
    exit_with_parent()
    serve(int(sys.argv[1]))
