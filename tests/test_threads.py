"""Counting the CPU cores that a process may use."""

import os

import pytest

from speccache import threads
from speccache.plugin import Rank, available_cores
from speccache.writing.ranks import count_local_ranks


def v1(folder, quota):
    return {f"cpu/{folder}cpu.cfs_quota_us": f"{quota}\n", f"cpu/{folder}cpu.cfs_period_us": "50\n"}


@pytest.mark.parametrize(
    ("cgroups", "files", "expected"),
    [
        (None, {}, 16),
        ("0::/", {"cpu.max": "max 100000\n"}, 16),
        ("0::/", {"cpu.max": "250000 100000\n"}, 3),
        ("0::/", {"cpu.max": "1000 100000\n"}, 1),
        ("0::/", {"cpu.max": "6400000 100000\n"}, 16),
        ("0::/job/step:0", {"job/cpu.max": "400 100", "job/step:0/cpu.max": "800 100"}, 4),
        ("0::/job", {"other/cpu.max": "100 100"}, 16),
        ("2:cpu,cpuacct:/job\n0::/", v1("", -1) | v1("job/", 100), 2),
        ("2:cpu,cpuacct:/docker/mounted-as-the-root", v1("", 250), 5),
        ("3:cpuset:/job\n2:cpu:/", v1("", -1) | v1("job/", 100), 16),
    ],
)
def test_cores_are_the_lowest_of_affinity_and_cgroup_quotas(
    tmp_path, monkeypatch, cgroups, files, expected
):
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    if cgroups:
        (tmp_path / "own").write_text(cgroups + "\n")
    monkeypatch.setattr(threads, "_OWN_CGROUPS", tmp_path / "own")
    monkeypatch.setattr(threads, "_CGROUP_MOUNT", tmp_path)
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: set(range(16)))
    assert available_cores() == expected


@pytest.mark.parametrize(
    ("variables", "own", "parents", "quota", "expected"),
    [
        ({}, 128, 128, None, 128),
        ({"LOCAL_WORLD_SIZE": "8", "TORCHELASTIC_RUN_ID": "a"}, 32, 32, None, 4),
        ({"LOCAL_WORLD_SIZE": "8", "TORCHELASTIC_RUN_ID": "a"}, 12, 128, None, 12),
        ({"LOCAL_WORLD_SIZE": "8"}, 128, 128, 20, 3),
        ({"OMPI_COMM_WORLD_LOCAL_SIZE": "4"}, 128, 128, None, 32),
        ({"SLURM_STEP_TASKS_PER_NODE": "4,8(x12)"}, 128, 128, None, 16),
        ({"SLURM_STEP_TASKS_PER_NODE": "8"}, 6, 6, None, 6),
    ],
)
def test_a_rank_gets_its_share_of_the_nodes_cores(
    monkeypatch, variables, own, parents, quota, expected
):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    monkeypatch.setattr(os, "cpu_count", lambda: 128)
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: range(parents if pid else own))
    monkeypatch.setattr(threads, "_cgroup_core_limits", lambda: [quota] if quota else [])
    assert threads.rank_cores(count_local_ranks(Rank(0, 100))) == expected


def test_a_process_pinned_to_one_core_counts_one():
    before = os.sched_getaffinity(0)
    os.sched_setaffinity(0, [min(before)])
    try:
        assert available_cores() == 1
    finally:
        os.sched_setaffinity(0, before)
