"""A freed value's memory is used again only by its own user, and only once nobody reads it."""

import os

from remote.calls.spare_files import SpareFiles
from remote.system.linux import map_privately, memory_file, reopen
from remote.transport.event_loop import EventLoop


def test_a_file_is_spare_only_for_its_user_and_once_it_is_unmapped():
    loop, made = EventLoop(), memory_file("test")
    os.write(made, b"x" * 4096)
    fd, reader, spares = reopen(made, os.O_RDWR), reopen(made, os.O_RDONLY), SpareFiles(loop)
    mapping = map_privately(reader, 4096)
    os.close(made)
    os.close(reader)
    spares.add(fd, "alice", 4096)
    assert spares.take("alice", 4096) is None and mapping.raw == b"x" * 4096
    del mapping
    assert spares.take("bob", 4096) is None and spares.take("alice", 1 << 20) is None
    assert spares.take("alice", 4096) == fd and spares.take("alice", 4096) is None
    os.close(fd)
    loop.close()
