"""Drives the real recovery, router, driver and scheduler through faults, replayably by seed.

model.py is the made-up model, and cluster.py the hosts and processes in Ray's and ZMQ's place.
engine.py has the clients and what they are promised, and faults.py the random runs.
"""
