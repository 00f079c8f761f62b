"""The directory that holds all state, and the operations on it.

One process at a time, the *owner*, holds the *lease* and opens the *store*. Everyone else sends it *requests*.
"""
