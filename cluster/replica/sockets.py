"""ZMQ sockets that only a replica's own processes can use."""

import shutil
import tempfile
from contextlib import ExitStack
from pathlib import Path
from typing import TypeAlias

import zmq
from zmq.utils.monitor import recv_monitor_message

from lockstep.cluster.replica.blueprint import Endpoint
from lockstep.cluster.short_path import short_path

Socket: TypeAlias = zmq.Socket[bytes]


def _socket(kind: int) -> Socket:
    socket: Socket = zmq.Context.instance().socket(kind)
    socket.linger = socket.sndhwm = socket.rcvhwm = 0  # Never wait at exit; never drop a message.
    socket.ipv6 = True
    return socket


class Listener:
    """A bound socket: in a private folder, or with CURVE on one address of this host."""

    def __init__(self, kind: int, host: str | None) -> None:
        self.socket = _socket(kind)
        if kind == zmq.XPUB:
            self.socket.xpub_verbose = True  # Report every subscriber, so that they can be counted.
        self._on_disk = ExitStack()
        key = b""
        if host:
            key, self.socket.curve_secretkey = zmq.curve_keypair()
            self.socket.curve_server = True
            self.socket.ipv6 = ":" in host
            self.socket.bind(f"tcp://[{host}]:*" if ":" in host else f"tcp://{host}:*")
        else:
            folder = Path(tempfile.mkdtemp(prefix="ls-"))
            self._on_disk.callback(shutil.rmtree, folder, ignore_errors=True)
            self.socket.bind(f"ipc://{self._on_disk.enter_context(short_path(folder, 100))}/socket")
        self.endpoint = Endpoint(self.socket.getsockopt_string(zmq.LAST_ENDPOINT), key)

    def remove_folder(self) -> None:
        """Once the peers are connected nothing need stay on disk, however this process ends."""
        self._on_disk.close()


class Connection:
    """A connected socket that notices when its peer dies, freezes or is cut off.

    The side that connects is the one that watches, so a stranger who knocks on a bound port can
    never look like a lost peer. ZMQ's own thread answers heartbeats, also during a long step.
    """

    def __init__(self, kind: int, endpoint: Endpoint, silence: float) -> None:
        self.socket = socket = _socket(kind)
        socket.ipv6 = "[" in endpoint.address
        if endpoint.key:
            socket.curve_publickey, socket.curve_secretkey = zmq.curve_keypair()
            socket.curve_serverkey = endpoint.key
        if kind == zmq.SUB:
            socket.subscribe(b"")
        socket.reconnect_ivl = -1  # A message may have been lost meanwhile.
        socket.heartbeat_ivl = max(1, int(min(silence / 4, 1) * 1000))
        socket.heartbeat_timeout = int(silence * 1000)
        socket.connect_timeout = socket.handshake_ivl = int(max(silence, 10) * 1000)
        events = zmq.EVENT_HANDSHAKE_SUCCEEDED | zmq.EVENT_DISCONNECTED | zmq.EVENT_CLOSED
        self.lost: Socket = socket.get_monitor_socket(events)
        """Becomes readable when the peer is lost."""
        socket.connect(endpoint.address)
        answered = self.lost.poll(2 * socket.handshake_ivl)
        if (
            not answered
            or recv_monitor_message(self.lost)["event"] != zmq.EVENT_HANDSHAKE_SUCCEEDED
        ):
            self.close()
            raise ConnectionError(f"nothing answers at {endpoint.address}")

    def close(self) -> None:
        self.socket.disable_monitor()
        self.lost.close(0)
        self.socket.close()
