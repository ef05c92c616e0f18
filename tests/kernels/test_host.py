import psutil
import pytest

from lockstep.kernels import host


def machine(root, files):
    for name, content in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(content)
    return root


@pytest.mark.parametrize(
    "files",
    [
        {
            "proc/self/cgroup": "0::/pod/app\n",
            "sys/fs/cgroup/pod/app/memory.max": "max\n",
            "sys/fs/cgroup/pod/app/cpu.max": "max 100000\n",
            "sys/fs/cgroup/pod/memory.max": "9000\n",
            "sys/fs/cgroup/pod/memory.current": "5000\n",
            "sys/fs/cgroup/pod/memory.stat": "anon 4000\nactive_file 400\ninactive_file 600\n",
            "sys/fs/cgroup/pod/cpu.max": "50000 100000\n",
        },
        {
            "proc/self/cgroup": "4:memory:/docker/x\n3:cpu,cpuacct:/docker/x\n",
            "sys/fs/cgroup/memory/memory.limit_in_bytes": "9000\n",
            "sys/fs/cgroup/memory/memory.usage_in_bytes": "5000\n",
            "sys/fs/cgroup/memory/memory.stat": "total_inactive_file 1000\n",
            "sys/fs/cgroup/cpu,cpuacct/cpu.cfs_quota_us": "100000\n",
            "sys/fs/cgroup/cpu,cpuacct/cpu.cfs_period_us": "100000\n",
        },
    ],
    ids=["v2", "v1"],
)
def test_a_containers_limits_hold(tmp_path, files):
    assert host.free_memory(machine(tmp_path, files)) == 5000
    assert host.cores(tmp_path) == 1


def test_without_cgroups_the_machine_decides(tmp_path):
    assert 1 << 28 < host.free_memory(tmp_path) <= psutil.virtual_memory().total


def test_pages_take_no_memory_until_they_are_touched():
    before = psutil.Process().memory_info().rss
    pages = host.pages(8 << 30)
    pages[-1] = 1
    assert psutil.Process().memory_info().rss - before < 64 << 20
