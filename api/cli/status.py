"""`lockstep status`"""

import argparse

import msgspec

from lockstep.api.cli.common import Commands, add_command, print_table
from lockstep.api.config.flags import add_config_flag
from lockstep.cluster.fleet.status import Status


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
        print_status(name, status)
    return 0


def print_status(name: str, status: Status) -> None:
    # A deployment of an earlier release does not give each replica's size.
    sizes = [each.tensor_parallel_size or status.tensor_parallel_size for each in status.replicas]
    listed = " and ".join(map(str, sorted(set(sizes))))
    if (stages := sorted({each.pipeline_parallel_size for each in status.replicas})) != [1]:
        listed += f", PP {' and '.join(map(str, stages))}"
    print(f"{name}: {status.model}, TP {listed}, {status.queued} queued")
    own = ("replica", "state", "requests", "KV", "restarts", "device", "TP", "PP")
    rows: list[tuple[object, ...]] = [(*own, "process", "host", "pid")]
    for index, (replica, size) in enumerate(zip(status.replicas, sizes, strict=True)):
        load = replica.requests, f"{replica.kv_usage:.0%}", replica.restarts
        device, driver = f"{replica.device} {replica.accelerator_type or ''}", replica.driver
        process = "driver", driver or "", driver.pid if driver else ""
        kind = device.strip(), size, replica.pipeline_parallel_size
        rows.append((index, replica.state, *load, *kind, *process))
        rows += [
            (*[""] * len(own), f"rank {r}", host, host.pid) for r, host in enumerate(replica.ranks)
        ]
    print_table(rows)
    mixed = len({replica.device for replica in status.replicas}) > 1
    for avoided in status.avoided:
        only = f" for {avoided.device}" * (mixed and avoided.code in ("unfit", "failing"))
        print(f"avoids {avoided.host}{only}, {avoided.code}: {avoided.reason}")
    for each in status.recoveries:
        took = (
            "not back yet" if each.seconds_taken is None else f"back in {each.seconds_taken:.0f} s"
        )
        cause = each.cause if each.cause.isprintable() else ascii(each.cause)
        print(f"{each.seconds_ago:.0f} s ago, replica {each.replica} regrouped ({took}): {cause}")
    if (audits := status.audits).done or audits.skipped:
        print(f"audits: {audits.done} done, {audits.failed} mismatched, {audits.skipped} skipped")
