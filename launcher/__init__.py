"""The *launcher*: the daemon on a login node, which keeps pilots alive in the batch system's gaps.

A *gap* is some nodes and how long they stay free. A *job* is always the batch system's; ours are *pilots*.
"""
