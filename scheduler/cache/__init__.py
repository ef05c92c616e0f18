"""Which pages of the cache each request holds, and what requests with one prefix share."""
