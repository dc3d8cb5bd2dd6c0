import os

import pytest

import quantir
from quantir.runtime.threads import cpu_quota, resolve_threads
from test.processes import in_fork


@pytest.mark.parametrize(
    ("membership", "files", "expected"),
    [
        ("0::/", {"cpu.max": "150000 100000\n"}, 2),
        ("0::/", {"cpu.max": "max 100000\n"}, None),
        ("0::/a/b", {"a/b/cpu.max": "800000 100000\n", "a/cpu.max": "300000 100000\n"}, 3),
        ("0::/hidden/by/the/container", {"cpu.max": "10000 100000\n"}, 1),
        (
            "2:cpu,cpuacct:/a",
            {"cpu/a/cpu.cfs_quota_us": "400000\n", "cpu/a/cpu.cfs_period_us": "100000\n"},
            4,
        ),
        ("1:cpu:/", {"cpu/cpu.cfs_quota_us": "-1\n", "cpu/cpu.cfs_period_us": "100000\n"}, None),
        ("3:cpuset:/a", {"cpu/a/cpu.cfs_quota_us": "400000\n", "cpu/a/cpu.cfs_period_us": "100000\n"}, None),
        ("", {}, None),
    ],
)
def test_container_limits(tmp_path, membership, files, expected):
    for name, text in {"cgroup": membership, **files}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert cpu_quota(tmp_path / "cgroup", tmp_path) == expected


def test_the_default_follows_affinity(monkeypatch):
    def pinned():
        os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
        assert resolve_threads(None) == 1

    monkeypatch.delenv("QUANTIR_THREADS", raising=False)
    assert in_fork(pinned) == 0


def test_the_environment_sets_only_the_default(monkeypatch):
    monkeypatch.setenv("QUANTIR_THREADS", "7")
    assert (resolve_threads(None), resolve_threads(3)) == (7, 3)
    monkeypatch.setenv("QUANTIR_THREADS", "many")
    with pytest.raises(quantir.UsageError, match="QUANTIR_THREADS"):
        resolve_threads(None)


@pytest.mark.parametrize("threads", [0, -1, 257, 1.5, "2", True])
def test_senseless_counts_are_refused(threads):
    with pytest.raises(quantir.UsageError, match="from 1 to 256"):
        resolve_threads(threads)
