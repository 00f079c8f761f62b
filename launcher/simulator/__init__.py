"""Replays a scheduler's log with the launcher's own planner."""
