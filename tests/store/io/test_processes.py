"""CPU quotas, in files laid out as the kernel's manuals of cgroup v1 and v2 describe them."""

import os

import pytest

from shardyard_store.io import processes

V1 = "4:memory:/docker/ab\n3:cpu,cpuacct:/docker/ab\n0::/\n"


def v1(folder, quota):
    return {f"{folder}/cpu.cfs_quota_us": quota, f"{folder}/cpu.cfs_period_us": 100000}


@pytest.mark.parametrize(
    ("own", "files", "cpus"),
    [
        ("0::/\n", {}, 64),
        ("0::/\n", {"cpu.max": "max 100000"}, 64),
        ("0::/\n", {"cpu.max": "250000 100000"}, 3),
        ("0::/\n", {"cpu.max": "10000 100000"}, 1),
        ("0::/\n", {"cpu.max": "9900000 100000"}, 64),
        ("0::/pod/box\n", {"pod/cpu.max": "200000 50000", "pod/box/cpu.max": "max 100000"}, 4),
        (V1, v1("cpu,cpuacct", 200000), 2),
        (V1, v1("cpu,cpuacct", -1), 64),
        (V1, v1("cpu,cpuacct", -1) | v1("cpu,cpuacct/docker/ab", 500000), 5),
        (V1, v1("cpu,cpuacct/docker/other", 100000), 64),
    ],
)
def test_the_smallest_quota_of_the_own_cgroup_and_those_above_counts(
    tmp_path, monkeypatch, own, files, cpus
):
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n")
    (tmp_path / "own").write_text(own)
    monkeypatch.setattr(processes, "_OWN_CGROUPS", tmp_path / "own")
    monkeypatch.setattr(processes, "_CGROUP_MOUNTS", tmp_path)
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: range(64), raising=False)
    assert processes.available_cpus() == cpus
