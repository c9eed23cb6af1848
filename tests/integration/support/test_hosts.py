"""The test hosts are as far apart as the tests that use them assume."""

from tests.support.hosts import Network
from tests.support.waiting import is_running

LISTEN = "import socket, sys; s = socket.create_server(('', 7000)); print(flush=True); sys.stdin.read()"
REACH = "import socket, sys; socket.create_connection((sys.argv[1], 7000), float(sys.argv[2]))"


def test_hosts_share_no_files_and_end_with_their_network(tmp_path):
    with Network(tmp_path) as network:
        one, two = network.host("one"), network.host("two")
        secret = one.write("secret.txt", "text")
        one.run("touch", "/tmp/mine")
        look = f"import os, remote; print(os.uname()[1], os.path.exists('{secret}'), os.path.exists('/tmp/mine'))"
        assert one.python("-c", look).stdout == "one True True\n"
        assert two.python("-c", look).stdout == "two False False\n"
        spawned = two.spawn("-c", "import os; print(os.getpid(), flush=True); input()")
        process = two.process(int(spawned.stdout.readline()))
        assert [process] == [two.inside(spawned)] == two.processes()
    assert not is_running(process)


def test_a_cut_parts_only_the_hosts_that_it_names(tmp_path):
    def reaches(source, target, wait_s):
        return source.python("-c", REACH, target.name, wait_s, check=False).returncode == 0

    with Network(tmp_path) as network:
        one, two, three = map(network.host, ("one", "two", "three"))
        one.spawn("-c", LISTEN).stdout.readline()
        network.cut(one, two)
        assert reaches(three, one, 30) and not reaches(two, one, 0.3)
        network.cut(one)
        assert not reaches(three, one, 0.3)
        network.heal()
        assert reaches(two, one, 30) and reaches(three, one, 30)
