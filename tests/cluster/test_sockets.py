import socket

import pytest
import zmq

from lockstep.cluster.replica.blueprint import Endpoint
from lockstep.cluster.replica.sockets import Connection, Listener


def strangers(kind, endpoint):
    """One without CURVE, and one with a key of its own making."""
    for with_curve in (False, True):
        stranger = zmq.Context.instance().socket(kind)
        stranger.linger = 0
        if with_curve:
            stranger.curve_publickey, stranger.curve_secretkey = zmq.curve_keypair()
            stranger.curve_serverkey = zmq.curve_keypair()[0]
        stranger.connect(endpoint.address)
        yield stranger


def test_a_peer_without_the_key_gets_nothing():
    steps = Listener(zmq.XPUB, "127.0.0.1")
    assert steps.endpoint.address.startswith("tcp://127.0.0.1:")
    assert steps.endpoint.key.decode() not in repr(steps.endpoint)
    others = list(strangers(zmq.SUB, steps.endpoint))
    for stranger in others:
        stranger.subscribe(b"")
    rank = Connection(zmq.SUB, steps.endpoint, 5)
    steps.socket.recv()
    assert not steps.socket.poll(300)  # Only one subscription is counted.
    steps.socket.send(b"step")
    assert rank.socket.recv() == b"step"
    assert not any(stranger.poll(100) for stranger in others)
    for opened in (rank, steps.socket, *others):
        opened.close()


def test_a_peer_without_the_key_can_send_nothing_and_is_not_taken_for_a_loss():
    driver = Listener(zmq.ROUTER, "127.0.0.1")
    engine = Connection(zmq.DEALER, driver.endpoint, 5)
    for stranger in strangers(zmq.DEALER, driver.endpoint):
        stranger.send(b"forged", zmq.NOBLOCK)
        assert not driver.socket.poll(300)
        stranger.close()
    socket.create_connection(("127.0.0.1", int(driver.endpoint.address.split(":")[-1]))).close()
    with pytest.raises(ConnectionError):
        Connection(zmq.DEALER, Endpoint(driver.endpoint.address, zmq.curve_keypair()[0]), 5)
    engine.socket.send(b"real")
    assert driver.socket.recv_multipart()[1] == b"real"
    assert not engine.lost.poll(0)
    driver.socket.close()
    assert engine.lost.poll(10_000)
    engine.close()
