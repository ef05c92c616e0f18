"""A rank's side of the cache: what layers keep, how that fills pages, and where rows go."""
