"""Transfers between users' storage and the workspace. They run on the login node, never in a pilot."""

from gapfit.payload.errors import GapfitError


class StagingError(GapfitError):
    """A transfer failed, and would fail again. A stager gives the cause alone: its caller adds the URL."""


class MissingError(StagingError):
    """There is nothing at that URL."""


class PassingError(StagingError):
    """It may well work later: a cut connection, a time-out, a busy server."""

    def __init__(self, cause: str, wait: float = 0.0) -> None:
        super().__init__(cause)
        self.wait = wait  # as long as the server asked to be left alone


class CredentialError(StagingError):
    """The server refused who we are, or our credential for it is bad."""


class LostOutputError(StagingError):
    """The fault is in the sandbox, so only running the payload again can mend it."""


class FullError(PassingError):
    """A disk or a quota is full. That is nobody's failure, so it is waited out however long it takes."""


class CorruptError(StagingError):
    """What arrived is not what was meant to. It gets one more try."""
