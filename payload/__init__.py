"""What users ask for: the model, its states, and the reading of their files.

A *payload* is one unit of a user's work. A *campaign* is the payloads submitted together.
An *attempt* is one run of a payload, in a *sandbox* directory of its own.
"""
