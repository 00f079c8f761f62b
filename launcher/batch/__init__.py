"""Batch systems. A back end only builds commands and parses their output; `shell` runs them."""
