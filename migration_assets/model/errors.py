"""Every failure that we expect is either terminal or transient."""


class MigrationError(Exception):
    """Terminal: trying again cannot help. The message names the cause and the remedy."""


class UsageError(MigrationError):
    """A bad file or call."""


class TransientError(MigrationError):
    """Worth another try after a pause."""


class SupersededError(TransientError):
    """A newer run is working on the same partition."""


class BadExportError(MigrationError):
    """Staged files are missing, damaged or unreadable. A new export may succeed."""


class CancelledError(MigrationError):
    """The run was asked to stop."""
