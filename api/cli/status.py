"""`lockstep status`"""

import argparse

import msgspec

from lockstep.api.cli.common import Commands, add_command, print_table
from lockstep.api.config.flags import add_config_flag


def register(commands: Commands) -> None:
    parser = add_command(commands, "status", run, "List a Ray cluster's deployments.", "[options]")
    parser.add_argument(
        "--ray-address", metavar="X", help="By default RAY_ADDRESS, or this host's."
    )
    parser.add_argument("--json", action="store_true", help="Print it as JSON.")
    add_config_flag(parser)


def run(args: argparse.Namespace) -> int:
    from lockstep.cluster.on_ray.status_board import cluster_status

    deployments = cluster_status(args.ray_address)
    if args.json:
        print(msgspec.json.encode(deployments).decode())
        return 0
    if not deployments:
        print("no deployments")
    for name, status in deployments.items():
        sizes = {r.tensor_parallel_size or status.tensor_parallel_size for r in status.replicas}
        listed = " and ".join(map(str, sorted(sizes)))
        print(f"{name}: {status.model}, TP {listed}, {status.queued} queued")
        rows: list[tuple[object, ...]] = [
            ("replica", "state", "requests", "KV", "restarts", "device", "process", "host", "pid")
        ]
        for index, replica in enumerate(status.replicas):
            state = (
                index,
                replica.state,
                replica.requests,
                f"{replica.kv_usage:.0%}",
                replica.restarts,
                f"{replica.device} {replica.accelerator_type or ''}".strip(),
            )
            driver = replica.driver
            rows.append((*state, "driver", driver or "", driver.pid if driver else ""))
            rows += [
                (*[""] * len(state), f"rank {r}", host, host.pid)
                for r, host in enumerate(replica.ranks)
            ]
        print_table(rows)
        for avoided in status.avoided:
            others = {replica.device for replica in status.replicas} - {avoided.device}
            only = (
                f" for {avoided.device}" if others and avoided.code in ("unfit", "failing") else ""
            )
            print(f"avoids {avoided.host}{only}, {avoided.code}: {avoided.reason}")
    return 0
