"""Servers that give the launcher payloads, and are told what became of them."""
