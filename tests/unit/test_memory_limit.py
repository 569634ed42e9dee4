"""The room that cgroups leave, read from copies of /proc and /sys."""

import psutil
import pytest

from samestep._snapshots import memory_limit
from samestep._snapshots.memory_limit import room_in_cgroups

UNLIMITED_V1 = 9223372036854771712


def mount_v1(top="/", at="/sys/fs/cgroup/memory", controllers="memory"):
    return f"40 36 0:36 {top} {at} rw,relatime shared:7 - cgroup cgroup rw,{controllers}"


def mount_v2(top="/", at="/sys/fs/cgroup"):
    return f"46 36 0:42 {top} {at} rw,relatime - cgroup2 cgroup2 rw,nsdelegate"


def statistics(**values):
    return "\n".join(f"{key} {value}" for key, value in values.items())


def v1(limit, usage, hierarchy=1, **stat):
    return {"limit_in_bytes": limit, "usage_in_bytes": usage, "use_hierarchy": hierarchy, "stat": statistics(**stat)}


def v2(limit, usage, high="max", **stat):
    return {"max": limit, "high": high, "current": usage, "stat": statistics(**stat)}


@pytest.fixture
def room(tmp_path):
    def read(membership, mounts, groups):
        files = {
            "proc/self/cgroup": membership,
            "proc/self/mountinfo": "\n".join(["22 1 8:1 / / rw - ext4 /dev/sda1 rw", *mounts]),
        }
        for folder, values in groups.items():
            files |= {f"sys/fs/cgroup/{folder}/memory.{name}": value for name, value in values.items()}
        for name, value in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(f"{value}\n")
        return room_in_cgroups(tmp_path)

    return read


@pytest.mark.parametrize(
    ("job", "task", "expected"),
    [
        (v2("max", 500), v2("max", 100), None),
        (v2("max", 500), v2(1000, 100), 900),
        (v2(1000, 700), v2("max", 100), 300),
        (v2(1000, 900), v2(500, 100), 100),  # its siblings have taken most of the parent's limit
        (v2(1000, 700), {"pressure": ""}, 300),  # the controller is not enabled for the task
        (v2(1000, 100, high=600), v2("max", 100), 500),
        (v2(1000, 700, high=600), v2("max", 100), 0),
        (v2(1000, 950, file=700, shmem=400, active_file=100, inactive_file=200, slab_reclaimable=10), {"x": 0}, 360),
    ],
)
def test_v2_takes_the_least_room_of_any_level(job, task, expected, room):
    assert room("0::/job/task", [mount_v2()], {"job": job, "job/task": task}) == expected


@pytest.mark.parametrize(
    ("job", "task", "expected"),
    [
        (v1(UNLIMITED_V1, 500), v1(UNLIMITED_V1, 100, hierarchical_memory_limit=UNLIMITED_V1), None),
        (v1(UNLIMITED_V1, 500), v1(1000, 100), 900),
        (v1(1000, 700), v1(UNLIMITED_V1, 100, hierarchical_memory_limit=1000), 300),
        (v1(1000, 700, hierarchy=0), v1(2000, 100), 1900),
        (
            v1(1000, 950, total_cache=700, total_shmem=400, total_active_file=100, total_inactive_file=200),
            {"x": 0},
            350,
        ),
    ],
)
def test_v1_in_a_hybrid_layout_takes_the_least_room_of_any_level(job, task, expected, room):
    mounts = [mount_v1(at="/sys/fs/cgroup/cpu", controllers="cpu"), mount_v1(), mount_v2(at="/sys/fs/cgroup/unified")]
    groups = {"memory": v1(UNLIMITED_V1, 5000), "memory/job": job, "memory/job/task": task, "unified": {"pressure": ""}}
    assert room("5:cpu:/other\n4:memory:/job/task\n1:name=systemd:/\n0::/", mounts, groups) == expected


def test_a_cgroup_namespace_shows_the_container_at_the_top(room):
    assert room("0::/", [mount_v2()], {".": v2(1000, 400)}) == 600


def test_a_mount_may_begin_at_the_containers_own_cgroup(room):
    groups = {"memory": v1(1000, 400), "memory/inner": v1(UNLIMITED_V1, 100)}
    assert room("4:memory:/docker/abc/inner", [mount_v1(top="/docker/abc")], groups) == 600


def test_v1_tells_of_the_limit_of_a_parent_that_is_not_mounted(room):
    groups = {"memory": v1(UNLIMITED_V1, 400, hierarchical_memory_limit=1000)}
    assert room("4:memory:/pod/abc", [mount_v1(top="/pod/abc")], groups) == 600


def test_a_mount_that_a_later_one_hides_is_passed_over(room):
    assert room("0::/pod/abc", [mount_v2(), mount_v2(top="/pod/abc")], {".": v2(1000, 400)}) == 600


def test_names_may_hold_spaces_and_colons_and_controllers_may_share_a_mount(room):
    mount = mount_v1(at=r"/sys/fs/cgroup/cpu\040memory", controllers="cpu,memory")
    assert room("4:cpu,memory:/a:b", [mount], {"cpu memory/a:b": v1(1000, 400)}) == 600


@pytest.mark.parametrize(("own", "top"), [("/../other", "/"), ("/job2", "/job"), ("/", "/..")])
def test_the_limit_of_another_cgroup_does_not_count(own, top, room):
    assert room(f"0::{own}", [mount_v2(top)], {".": v2(1000, 400)}) is None


def test_a_system_without_cgroups_has_no_limit(tmp_path):
    assert room_in_cgroups(tmp_path) is None


@pytest.mark.parametrize(("in_cgroups", "expected"), [(None, 500), (900, 500), (100, 100), (0, 0)])
def test_the_machines_free_memory_is_a_limit_too(in_cgroups, expected, monkeypatch):
    machine = psutil.virtual_memory()._replace(available=500)
    monkeypatch.setattr(psutil, "virtual_memory", lambda: machine)
    monkeypatch.setattr(memory_limit, "room_in_cgroups", lambda _: in_cgroups)
    assert memory_limit.available_memory() == expected
