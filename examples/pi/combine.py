"""Add up the payloads' counts. Reads `gapfit list --json` on standard input."""

import json
import sys
from pathlib import Path

counts = [Path(payload["sandbox"], "stdout").read_text().split() for payload in json.load(sys.stdin)]
hits, darts = (sum(map(int, column)) for column in zip(*counts, strict=True))
print(f"pi is about {4 * hits / darts:.4f}, from {darts:,} darts in {len(counts)} payloads")
