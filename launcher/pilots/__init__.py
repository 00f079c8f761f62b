"""The owner's side of every pilot, whoever started it: its inbox, its journal, its work and its files."""
