"""Many processes: the driver, the actors, the bus between them and the rank check."""
