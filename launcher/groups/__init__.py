"""Process groups for a caller with no workspace: `gapfit exec` and `gapfit pm serve`."""
