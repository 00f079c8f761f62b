"""Where the idle node-hours went, in a real or a simulated run."""
