"""The command line. It turns arguments into requests and replies into text, and decides nothing itself."""
