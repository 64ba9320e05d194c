"""Who may use the local S3 server: its own keys, and the sessions that moto's STS hands out."""

import os
from collections.abc import Mapping

from moto.core.models import DEFAULT_ACCOUNT_ID
from moto.core.utils import utcnow

from migration_assets.sandbox.children.signatures import Account


def account_of(access_key: str) -> Account | None:
    if access_key == os.environ["SANDBOX_ACCESS_KEY"]:
        return Account(os.environ["SANDBOX_SECRET_KEY"])
    from moto.sts.models import sts_backends

    session = sts_backends[DEFAULT_ACCOUNT_ID]["aws"].get_assumed_role_from_access_key(access_key)
    if session is None:
        return None
    return Account(session.secret_access_key, session.session_token, session.expiration <= utcnow())


def role_refusal(call: Mapping[str, str]) -> str | None:
    """There is one role, and its trust policy asks for an external id."""
    trusted = (os.environ["SANDBOX_ROLE_ARN"], os.environ["SANDBOX_EXTERNAL_ID"])
    return None if (call.get("RoleArn"), call.get("ExternalId")) == trusted else "AccessDenied"
