"""A site's rules, for its submit filter and for every launcher on it."""
