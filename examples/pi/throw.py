"""Throw darts at the unit square. Print how many hit the quarter circle, and how many were thrown."""

import argparse
import random

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--seed", required=True)
parser.add_argument("--darts", type=int, required=True)
arguments = parser.parse_args()

draw = random.Random(arguments.seed).random
print(sum(draw() ** 2 + draw() ** 2 < 1 for _ in range(arguments.darts)), arguments.darts)
