import mmap
import os
import tempfile

import pytest

from raygnn.planning.nodes import UNLIMITED
from raygnn.runtime.node import readings
from raygnn.spec.errors import RunError
from raygnn.spec.units import MB

V2_NESTED = {
    "proc/self/cgroup": "0::/pod/job\n",
    "sys/fs/cgroup/pod/job/memory.max": "max\n",
    "sys/fs/cgroup/pod/job/memory.current": "10\n",
    "sys/fs/cgroup/pod/memory.max": "1000\n",
    "sys/fs/cgroup/pod/memory.current": "700\n",
    "sys/fs/cgroup/pod/memory.stat": "anon 500\ninactive_file 150\nactive_file 50\n",
    "sys/fs/cgroup/pod/memory.swap.max": "9000\n",
}
V1_IN_A_CONTAINER = {
    "proc/self/cgroup": "5:cpu:/docker/abc\n4:memory:/docker/abc\n",
    "sys/fs/cgroup/memory/memory.limit_in_bytes": "1000\n",
    "sys/fs/cgroup/memory/memory.usage_in_bytes": "400\n",
}


@pytest.mark.parametrize(
    ("files", "expected"), [(V2_NESTED, (1000, 500)), (V1_IN_A_CONTAINER, (1000, 600)), ({}, (UNLIMITED, UNLIMITED))]
)
def test_container_limits(tmp_path, files, expected):
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert readings.container_memory(tmp_path) == expected


def test_a_containers_limit_bounds_the_reading(monkeypatch):
    monkeypatch.setattr(readings, "container_memory", lambda root: (1000 * MB, 300 * MB))
    reading = readings.read_memory()
    assert (reading.memory, reading.available) == (1000 * MB, pytest.approx(250 * MB))


def test_a_process_is_seen_to_grow_and_its_peak_is_kept():
    before = readings.process_usage(os.getpid())
    block = b"x" * (200 * MB)
    during = readings.process_usage(os.getpid())
    del block
    assert during.own - before.own == pytest.approx(200 * MB, rel=0.1)
    assert readings.process_usage(os.getpid()).highest >= 0.98 * during.own


def test_without_rssanon_mapped_files_still_do_not_count_as_a_processs_own(monkeypatch, tmp_path):
    """As under gVisor, whose status has only the total."""
    with tempfile.TemporaryFile(dir="/dev/shm") as shared, (tmp_path / "partition").open("w+b") as partition:
        maps = []
        for file in (shared, partition):
            file.truncate(16 * MB)
            maps.append(mmap.mmap(file.fileno(), 16 * MB))
            maps[-1][::4096] = b"x" * (16 * MB // 4096)
        expected = readings.process_usage(os.getpid())
        monkeypatch.setattr(readings, "_numbers", lambda path: {"VmRSS:": 2**30})
        found = readings.process_usage(os.getpid())
    assert found.own == pytest.approx(expected.own, abs=8 * MB)
    assert 16 * MB <= found.shared <= expected.shared + 4 * MB
    assert readings.process_usage(2**30) == readings.Usage(0, 0, 0)


def test_a_folder_in_memory_is_recognised():
    assert readings.probe_machine("/dev/shm/not/there/yet", 0, 0).disk_is_memory


def test_a_folder_that_cannot_be_read_is_named_with_its_setting(tmp_path):
    with pytest.raises(RunError, match=r"cannot use .* File name too long\. Set resources\.local_dir"):
        readings.probe_machine(str(tmp_path / ("long" * 100)), 0, 0)
