"""`lockstep readmit`"""

import argparse

from lockstep.api.cli.common import Commands, add_command
from lockstep.api.config.flags import add_config_flag
from lockstep.cluster.fleet.status import AvoidedHost

_LEAST_ID = 8  # characters of a node's id


def register(commands: Commands) -> None:
    help = "Let a Ray cluster's deployments use a host again that they avoid."
    parser = add_command(commands, "readmit", run, help, "HOST [options]")
    parser.add_argument("host", metavar="HOST", help="Its name, its address or Ray's id for it.")
    parser.add_argument(
        "--ray-address", metavar="X", help="By default RAY_ADDRESS, or this host's."
    )
    add_config_flag(parser)


def _is_meant(host: AvoidedHost, text: str) -> bool:
    name, _, address = host.host.removesuffix(")").rpartition(" (")
    by_id = len(text) >= _LEAST_ID and host.node.startswith(text)
    return by_id or text in (host.host, name, address)


def run(args: argparse.Namespace) -> int:
    from lockstep.cluster.on_ray.status_board import cluster_status, readmit

    deployments = cluster_status(args.ray_address)
    avoided = [(name, host) for name, status in deployments.items() for host in status.avoided]
    meant = [(name, host) for name, host in avoided if _is_meant(host, args.host)]
    if not meant:
        others = ", ".join(dict.fromkeys(host.host for _, host in avoided)) or "none"
        raise ValueError(f"no deployment avoids {args.host!r}; the avoided hosts are: {others}")
    # A host is listed once for each device that avoids it.
    for name, node, shown in dict.fromkeys((name, host.node, host.host) for name, host in meant):
        readmit(name, node)
        print(f"{name}: {shown} is readmitted")
    return 0
