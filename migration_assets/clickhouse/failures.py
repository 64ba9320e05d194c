"""Sorts ClickHouse's errors into terminal and transient, and adds the remedy."""

import re

from migration_assets.clickhouse.transports import StatementError
from migration_assets.model.errors import (
    AccessError,
    MigrationError,
    TransientError,
    UnreachableError,
)
from migration_assets.model.secrets import redact

_LOGIN_CODES = {192, 193, 194, 195, 516}
_GRANT_CODES = {164, 291, 497}
_MEMORY_LIMIT, _S3_ERROR = 241, 499
_TRANSIENT_CODES = {
    159: "TIMEOUT_EXCEEDED",
    202: "TOO_MANY_SIMULTANEOUS_QUERIES",
    203: "NO_FREE_CONNECTION",
    209: "SOCKET_TIMEOUT",
    210: "NETWORK_ERROR",
    216: "QUERY_WITH_SAME_ID_IS_ALREADY_RUNNING",
    236: "ABORTED",
    242: "TABLE_IS_READ_ONLY",
    252: "TOO_MANY_PARTS",
    279: "ALL_CONNECTION_TRIES_FAILED",
    319: "UNKNOWN_STATUS_OF_INSERT",
    384: "PART_IS_TEMPORARILY_LOCKED",
    394: "QUERY_WAS_CANCELLED",
    439: "CANNOT_SCHEDULE_TASK",
    473: "DEADLOCK_AVOIDED",
    517: "CANNOT_ASSIGN_ALTER",
    745: "SERVER_OVERLOADED",
    999: "KEEPER_EXCEPTION",
    1000: "POCO_EXCEPTION",
}
_S3_REFUSAL = re.compile(
    r"code: 40[0134]|Access ?Denied|NoSuch(Key|Bucket)|InvalidAccessKey|SignatureDoesNot"
    r"|does not exist|RESOURCE_NOT_FOUND",
    re.IGNORECASE,
)
_NOISE = re.compile(
    r"^.*?DB::Exception: |\s*\(version [^\n]*|\s*\(for url [^)]*\)|:? Expected one of:.*", re.DOTALL
)
# A syntax error echoes the statement cut at any byte, where a secret no longer matches whole.
_ECHOED_CALL = re.compile(r"\b(s3|S3|CnchS3)\('.*", re.DOTALL)
_MAX_MESSAGE = 900


def explain(error: StatementError, server: str) -> MigrationError:
    text = _NOISE.sub("", redact(str(error))).strip().rstrip(".")
    if error.code == 62:
        text = _ECHOED_CALL.sub(r"\1(...)", text)
    text = text[:_MAX_MESSAGE]
    if error.code is None:
        return _no_answer(text, server)
    if error.code in _LOGIN_CODES:
        return AccessError(f"The {server} refused the login. Check its user and password.")
    if error.code in _GRANT_CODES:
        return AccessError(f"The user lacks a grant on the {server}: {text}")
    if error.code == _MEMORY_LIMIT:
        kind = TransientError if "total" in text else MigrationError
        return kind(f"The {server} ran out of memory: {text}. Lower its limits.concurrency.")
    # The next try gets new temporary keys.
    is_refusal = _S3_REFUSAL.search(text) and "ExpiredToken" not in text
    passing_s3_fault = error.code == _S3_ERROR and not is_refusal
    kind = TransientError if error.code in _TRANSIENT_CODES or passing_s3_fault else MigrationError
    return kind(f"The {server} says: {text}")


def _no_answer(text: str, server: str) -> MigrationError:
    if "CERTIFICATE_VERIFY_FAILED" in text or "certificate verify failed" in text:
        return AccessError(
            f"The TLS certificate of the {server} is not trusted, or is for another host name. "
            "Set ca_file to the certificate of its authority."
        )
    if "is for clickhouse-client program" in text:
        return AccessError(
            f"The {server} speaks the native protocol on that port. Set `protocol: native`, "
            "or give its HTTP port."
        )
    cause = re.search(r"\[(?:Errno -?\d+|SSL[^\]]*)\] ([^'\"(]+)", text)
    return UnreachableError(
        f"No answer from the {server} ({cause[1].strip() if cause else text}). "
        "Check that it is up, and its host, port, protocol and secure."
    )
