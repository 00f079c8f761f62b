"""What runs on compute nodes.

A *pilot* is one MPI job. Each rank is a *worker*, by default one a node, with a *guardian* process that starts
and reaps its payloads. Rank 0 also hands out the work: it reads the pilot's *inbox* and writes its *journal*.

This package imports only the standard library, mpi4py, msgspec and psutil.
"""
