"""Sorts MySQL's errors into terminal and transient, and adds the remedy."""

from migration_assets.model.errors import (
    AccessError,
    MigrationError,
    TransientError,
    UnreachableError,
)

_LOGIN_CODES = {1045, 1130, 1698, 1820, 1862, 3118, 4151}
# MySQL answers XA RECOVER with 1401, a fatal error in the branch, if the user lacks its grant.
_GRANT_CODES = {1044, 1142, 1143, 1227, 1401}
_NO_ANSWER_CODES = {0, 1053, 1927, 2003, 2006, 2013, 2014, 4031}
_TRANSIENT_CODES = {
    1040: "too many connections",
    1203: "too many connections for the user",
    1205: "lock wait timeout",
    1213: "deadlock",
    1226: "the user's resource limit",
    1317: "killed",
    1412: "the table's definition has changed",
}
_TLS_REQUIRED, _NO_TLS, _LOG_UNREADABLE = 3159, 2026, 1236
_MAX_MESSAGE = 600


class LogGoneError(MigrationError):
    """The binlog cannot be followed on from a position."""


def explain(code: int, text: str, server: str) -> MigrationError:
    text = text[:_MAX_MESSAGE].rstrip(".")
    if "CERTIFICATE_VERIFY_FAILED" in text:
        return AccessError(
            f"The TLS certificate of the {server} is not trusted, or is for another host name. "
            "Set ca_file to the certificate of its authority."
        )
    if code in (_TLS_REQUIRED, _NO_TLS):
        return AccessError(f"The {server} and source.secure disagree about TLS: {text}.")
    if code in _LOGIN_CODES:
        return AccessError(
            f"The {server} refused the login. Check its user and password, and whether it requires "
            "TLS."
        )
    if code in _GRANT_CODES:
        return AccessError(f"The user lacks a grant on the {server}: {text}.")
    if code in _NO_ANSWER_CODES:
        return UnreachableError(
            f"No answer from the {server} ({text}). Check that it is up, and its host and port."
        )
    kind = TransientError if code in _TRANSIENT_CODES else MigrationError
    return (LogGoneError if code == _LOG_UNREADABLE else kind)(f"The {server} says: {text}.")
