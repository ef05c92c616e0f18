"""Replicas that differ: how they are declared, shown and given hosts. No Ray runs."""

import re
from dataclasses import replace
from pathlib import Path

import pytest

from lockstep import LLM, EngineArgs
from lockstep.api.cli.main import main
from lockstep.api.cli.status import print_status
from lockstep.cluster.devices import local_device
from lockstep.cluster.fleet.status import AvoidedHost, ReplicaStatus, Status
from lockstep.cluster.kinds import kinds_of, one_replica, requests_per_step
from lockstep.cluster.on_ray.neighbours import Neighbours
from lockstep.cluster.replica.blueprint import Blueprint, Host

EXAMPLE = Path(__file__).parents[2] / "configs/gpus-and-cpus.yaml"
MIXED = [{"device": "cuda"}, {"device": "cpu"}]


def test_an_entry_inherits_what_it_does_not_set():
    args = EngineArgs.from_config(EXAMPLE, max_num_seqs=100, accelerator_type="L4")
    assert [
        (k.data_parallel_size, k.device, k.accelerator_type, k.tensor_parallel_size, k.max_num_seqs)
        for k in kinds_of(args)
    ] == [(2, "cuda", "H100", 1, 100), (1, "cuda", "A100", 2, 100), (1, "cpu", None, 2, 16)]
    assert kinds_of(args)[2].kv_cache_memory_bytes == 8 << 30
    assert requests_per_step(args) == 316
    assert one_replica(args) == kinds_of(args)[2]


def test_without_entries_there_is_one_kind():
    args = EngineArgs("m", tensor_parallel_size=2, data_parallel_size=3)
    assert [vars(kind) for kind in kinds_of(args)] == [vars(args)]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("replicas: 4", "line 1: replicas cannot be '4'.*set data_parallel_size"),
        ("replicas: []", r"line 1: replicas cannot be \[\]: expected a list of entries"),
        ("replicas: [cpu, cuda]", "line 1: .*expected a list of entries"),
        ("replicas: {device: cpu}", "line 1: .*expected a list of entries"),
        ("replicas:\n- count: 2\n  devise: cpu", "line 3: .*'devise'; did you mean device"),
        ("replicas:\n- {}\n- device: gpu", "line 3: device cannot be 'gpu'"),
        ("replicas:\n- count: 0", "line 2: count cannot be 0"),
        ("replicas:\n- count: true", "line 2: count cannot be True"),
        ("replicas:\n- max_num_seqs: 1\n  max-num-seqs: 2", "line 3: max_num_seqs is set twice"),
        ("replicas:\n- model: other", "line 2: model cannot differ between replicas"),
        ("replicas:\n- arithmetic: 1", "line 2: arithmetic cannot differ between replicas"),
        ("replicas:\n- data_parallel_size: 2", "line 2: .*it has a count"),
        ("replicas:\n- accelerator_type: A 100", "line 2: .*such as A100"),
        ("replicas:\n- {}\n- {device: cpu, accelerator_type: L4}", r"replicas\[1\].*'L4', but"),
        ("data_parallel_size: 2\nreplicas: [{count: 3}]", "is 2, but the counts .* up to 3"),
        (
            "arithmetic: 1\nreplicas: [{device: cpu}, {accelerator_type: L4}]",
            r"arithmetic 1 runs on CPUs only, and replicas\[1\] would be on GPUs",
        ),
    ],
)
def test_a_wrong_file_is_one_line_with_the_cause(tmp_path, capsys, text, message):
    (path := tmp_path / "a.yaml").write_text(text)
    assert main(["config", "check", str(path)]) == 2
    out, err = capsys.readouterr()
    assert (out, err.count("\n")) == ("", 1) and re.search(f"a.yaml.*{message}", err)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"replicas": MIXED, "arithmetic": 1}, r"replicas\[0\] would be on GPUs"),
        ({"replicas": [{}, {"seed": 1}]}, r"in replicas\[1\], seed cannot differ"),
        ({"replicas": [{}, {"tensor_parallel_size": 6}]}, r"in replicas\[1\], .* allows 1 to 5"),
        ({"replicas": [{"accelerator_type": "L4"}]}, "accelerator_type needs a cluster"),
    ],
)
def test_wrong_arguments_are_refused_before_anything_starts(tiny, settings, message):
    with pytest.raises(ValueError, match=message):
        LLM(tiny, **settings)


def test_only_the_ranks_on_gpus_need_one(monkeypatch):
    monkeypatch.setattr("torch.cuda.device_count", lambda: 1)
    args = EngineArgs("m", replicas=[{"device": "cpu", "count": 4}, {}])
    assert local_device(args) == "cuda"
    with pytest.raises(ValueError, match="2 ranks need a GPU each, and PyTorch sees 1"):
        local_device(EngineArgs(**vars(args) | {"tensor_parallel_size": 2}))


def test_a_lone_entry_runs_in_process_with_its_own_settings(tiny, llm):
    with LLM(tiny, replicas=[{"device": "cpu", "kv_cache_memory_bytes": "16K"}]) as own:
        assert own.fingerprint == llm.fingerprint
        [result] = own.generate([[5] * 100], use_tqdm=False)
    assert "the KV cache has 64" in result.error


def cells(text):
    return [re.split(r"  +", line.strip()) for line in text.splitlines()]


def test_plan_shows_each_kind(tiny, capsys):
    assert main(["plan", str(tiny), "--config", str(EXAMPLE), "--max-model-len", "99"]) == 0
    sizes, kinds = capsys.readouterr().out.split("\n\n")
    [title], _, one, two, *_ = cells(sizes)
    assert title.endswith("arithmetic 2") and two[4] == "136 B"
    tokens = (8 << 30) // 136 // 64 * 64
    assert cells(kinds)[1:4] == [
        ["0", "2", "cuda H100", "1", "1", "shared", one[3], "from free memory"],
        ["1", "1", "cuda A100", "2", "1", "shared", two[3], "from free memory"],
        ["2", "1", "cpu", "2", "1", "32", two[3], f"8.0 GiB, at most {tokens} tokens"],
    ]


def test_status_shows_each_kind_also_while_it_recovers(capsys):
    host = Host("n", "a", "10.0.0.1", 7, 1, "")
    replicas = [
        ReplicaStatus("recovering", None, [], 0, 0, 0.0, 1, "cuda", "H100", 4, 2),
        ReplicaStatus("serving", host, [host], 3, 3, 0.5, 0, "cpu", None, 1),
    ]
    avoided = [AvoidedHost("n", "a", "unfit", "why", "cuda")]
    print_status("d", Status("m", 4, replicas, 0, 0, 0, avoided))
    title, heads, *rows = cells(capsys.readouterr().out)
    assert (title, heads[5:7]) == (["d: m, TP 1 and 4, PP 1 and 2, 0 queued"], ["device", "TP"])
    assert rows == [
        ["0", "recovering", "0", "0%", "1", "cuda H100", "4", "2", "driver"],
        ["1", "serving", "3", "50%", "0", "cpu", "1", "1", "driver", str(host), "7"],
        ["rank 0", str(host), "7"],
        ["avoids a for cuda, unfit: why"],
    ]


NODES = {
    name: {"NodeID": name, "Resources": {"CPU": 16} | resources}
    for name, resources in {
        "h100": {"GPU": 2, "accelerator_type:H100": 1},
        "a100": {"GPU": 2, "accelerator_type:A100": 1},
        "plain": {},
    }.items()
}
KINDS = kinds_of(EngineArgs(replicas=[{"accelerator_type": "H100"}, *MIXED]))


def test_a_kind_leaves_hosts_to_those_with_less_choice():
    each = [Neighbours(Blueprint(KINDS, at, None), [*NODES.values()]) for at in range(3)]
    assert [neighbours.placed_first() for neighbours in each] == [[], [0], [0, 1]]
    assert [each[0].uncontested(kind) for kind in KINDS] == [[node] for node in NODES.values()]


@pytest.mark.parametrize(("nodes", "threads"), [(["h100"], 10), (["h100", "plain"], 16)])
def test_a_cpu_rank_leaves_their_cores_to_the_gpu_ranks_beside_it(nodes, threads):
    kinds = [replace(KINDS[1], tensor_parallel_size=2, cpus_per_rank=3), KINDS[2]]
    neighbours = Neighbours(Blueprint(kinds, 1, None), [NODES[name] for name in nodes])
    [seat] = neighbours.seats([Host(nodes[-1], "", "", 0, 16, "")], [NODES[nodes[-1]]])
    assert (seat.threads, seat.ranks_on_host) == (threads, 1)
