"""Transfers between users' storage and the workspace. They run on the login node, never in a pilot."""

from gapfit.payload.errors import GapfitError


class StagingError(GapfitError):
    """A transfer failed. It concerns one payload only."""


class LostOutputError(StagingError):
    """The fault is in the sandbox, so only running the payload again can mend it."""
