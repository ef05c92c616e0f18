"""Every setting of the server."""

from dataclasses import dataclass
from typing import Annotated

from msgspec import Meta

from lockstep.cluster.declaration import setting


@dataclass
class ServerSettings:
    host: str = setting("127.0.0.1", "The address to listen on.")
    port: Annotated[int, Meta(ge=0, le=65535)] = setting(8000, "The port; 0 takes a free one.")
