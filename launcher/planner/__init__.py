"""The planner: a pure function from a snapshot to actions, each with a reason that a person can read."""
