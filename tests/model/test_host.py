import pytest

from nybble_model.host import free_memory_bytes, limit_spinning, usable_cpus


def cgroup(root, files):
    for name, text in files.items():
        (root / name).parent.mkdir(exist_ok=True)
        (root / name).write_text(text)
    return root


@pytest.mark.parametrize(
    "files", [{"cpu.max": "50000 100000"}, {"cpu/cpu.cfs_quota_us": "100000", "cpu/cpu.cfs_period_us": "100000"}]
)
def test_threads_follow_the_cpu_quota(tmp_path, files):
    assert usable_cpus(cgroup(tmp_path, files)) == 1


@pytest.mark.parametrize(
    "files",
    [
        {"memory.max": "1000", "memory.current": "700", "memory.stat": "anon 500\ninactive_file 200"},
        {
            "memory/memory.limit_in_bytes": "1000",
            "memory/memory.usage_in_bytes": "700",
            "memory/memory.stat": "inactive_file 1\ntotal_inactive_file 200",
        },
    ],
)
def test_free_memory_follows_the_limit_and_counts_the_page_cache(tmp_path, files):
    assert free_memory_bytes(cgroup(tmp_path, files)) == 500


def test_an_unlimited_group_limits_nothing(tmp_path):
    unlimited = usable_cpus(tmp_path)
    cgroup(tmp_path, {"cpu.max": "max 100000", "memory.max": "max", "memory.current": "5"})
    assert usable_cpus(tmp_path) == unlimited and free_memory_bytes(tmp_path) > 1 << 20


def test_spinning_is_limited_unless_the_user_has_chosen():
    limit_spinning(environment := {})
    assert environment == {"GOMP_SPINCOUNT": "1000"}
    for chosen in ({"OMP_WAIT_POLICY": "active"}, {"GOMP_SPINCOUNT": "infinite"}):
        limit_spinning(environment := dict(chosen))
        assert environment == chosen


def test_pages_that_other_servers_map_are_not_free(tmp_path):
    files = {"memory.max": "1000", "memory.current": "700", "memory.stat": "active_file 400\nfile_mapped 300"}
    root = cgroup(tmp_path, files)
    assert [free_memory_bytes(root, needed_file_bytes=nbytes) for nbytes in (0, 100, 5000)] == [700, 600, 400]
