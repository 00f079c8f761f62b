"""Fill a supercomputer's idle gaps with many small payloads.

Every rank of every pilot imports this module, so it must import nothing.
"""

__version__ = "0.1.0"
