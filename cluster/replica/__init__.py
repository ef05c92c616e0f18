"""One replica: a driver, its ranks, and the messages and checks between them."""
