"""vLLM's path for these names."""

import os
import socket

__all__ = ["get_ip", "get_open_port"]


def get_ip() -> str:
    return os.environ.get("VLLM_HOST_IP") or socket.gethostbyname(socket.gethostname())


def get_open_port() -> int:
    with socket.socket() as probe:
        probe.bind(("", 0))
        return int(probe.getsockname()[1])
