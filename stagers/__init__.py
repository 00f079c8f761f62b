"""Transfers between users' storage and the workspace. They run on the login node, never in a pilot."""
