"""What all the replicas have in common: routing, recovery and status. No I/O, clock or thread."""
