"""The floor of an actor's life: a process with the same imports forks a child, which answers once and exits."""

import os

from benchmarks.harness import check, emit, rate
from benchmarks.libraries import Library
from benchmarks.subject import Subject


async def life(_):
    reader, writer = os.pipe()
    if not (pid := os.fork()):
        os.write(writer, b"%d" % Subject().pid())
        os._exit(0)
    check(int(os.read(reader, 20)) == pid)
    os.waitpid(pid, 0)
    os.close(reader)
    os.close(writer)


async def main():
    emit("lives", await rate(life))


if __name__ == "__main__":
    Library().run(main())
