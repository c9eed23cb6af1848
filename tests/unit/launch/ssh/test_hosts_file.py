"""The hosts file, the command line made of it, and what ssh's complaints mean."""

import io

import pytest

from remote.launch.ssh import hosts_file, launcher
from remote.launch.ssh.hosts_file import Login

CLEAN = [Login("gpu1"), Login("10.0.0.7", "ann", 2222), Login("fd00::7", "ann@lab.org")]


def read(data):
    return hosts_file.read(io.TextIOWrapper(io.BytesIO(data), "utf-8-sig", "surrogateescape"), "hosts")


@pytest.mark.parametrize(
    "data",
    [
        b"gpu1\nann@10.0.0.7:2222\nann@lab.org@[fd00::7]",
        b"\xef\xbb\xbfgpu1\r\n\r\nann@10.0.0.7:2222\r\nann@lab.org@[fd00::7]\r\n",
        b"# caf\xe9\r  gpu1\t# old\rssh://ann@10.0.0.7:2222#new\r\xc2\xa0ann@lab.org@[fd00::7]\xe2\x80\x8b\r",
        b"gpu1\nGPU1\nann@10.0.0.7:2222\n\xef\xbb\xbfgpu1\nann@lab.org@[fd00::7]\nann@10.0.0.7:02222\n",
    ],
)
def test_a_file_as_people_save_it_reads_like_a_clean_one(data):
    assert read(data) == CLEAN


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (b"a\n-oProxyCommand=reboot", "line 2: .* starts with a dash"),
        (b"ann@-oProxyCommand=reboot", "not a host"),
        (b"ssh://-F", "not a host"),
        (b"$(reboot)@a", "not a host"),
        (b"a slots=4", "one on each line"),
        (b"node[1-4]", "one on each line"),
        (b"a:", "not a host"),
        (b"a:0", "port outside"),
        (b"a:65536", "port outside"),
        ("a\r\n".encode("utf-16"), "line 1: .* Save the file as UTF-8"),
        ("# lab\r\na\r\n".encode("utf-16-be"), "line 1: .* Save the file as UTF-8"),
        (b"caf\xe9", "line 1: .* Save the file as UTF-8"),
        (b"a\r\n\x1a", "line 2: .*x1a' is not plain text"),
        (b"a\tb", "one on each line"),
        (b"# none\n\n", "hosts names no host"),
    ],
)
def test_a_line_that_is_no_host_is_refused_with_its_cause(data, cause):
    with pytest.raises(ValueError, match=cause):
        read(data)


def test_only_what_a_line_says_overrides_the_ssh_config():
    bare, full = (launcher.command(login, ["python3"]) for login in CLEAN[:2])
    assert not {"-l", "-p"} & set(bare) and bare[-3:-1] == ["--", "gpu1"]
    assert full[-7:-1] == ["-l", "ann", "-p", "2222", "--", "10.0.0.7"]


def test_long_hosts_get_token_names_that_fit_and_differ():
    names = {launcher.token_name(Login("a" * 80 + end, "ann", 22)) for end in "12"}
    assert [len(name) for name in names] == [64, 64]


@pytest.mark.parametrize(
    ("code", "stderr", "python", "cause"),
    [
        (255, "@ WARNING: REMOTE HOST IDENTIFICATION HAS CHANGED! @\nHost key verification failed.", "", "has changed"),
        (255, "ssh: Could not resolve hostname a: Name or service not known", "", "unreachable: Could not resolve"),
        (255, "ann@jump: Permission denied (publickey).\nConnection closed by UNKNOWN port 65535", "", "refused login"),
        (255, "Bad owner or permissions on /home/ann/.ssh/config", "", "ssh failed: Bad owner"),
        (1, "ModuleNotFoundError: No module named 'remote._version'", "/bin/python3", "xparl missing"),
        (1, "ModuleNotFoundError: No module named 'remote.launch.ssh.remote_end'", "/bin/python3", "wrong version"),
        (1, "This account is currently not available.", "", "the login shell failed: This account"),
    ],
)
def test_what_ssh_said_is_given_its_cause(code, stderr, python, cause):
    assert cause in launcher.diagnose(code, stderr, python, ["python3"])


@pytest.mark.parametrize(
    ("first_line", "dropped"),
    [
        ("kex_exchange_identification: read: Connection reset by peer", True),
        ("ann@jump: Permission denied (publickey).", False),
        ("channel 0: open failed: connect failed: Connection refused", False),
        ("ssh: connect to host jump port 22: No route to host", False),
    ],
)
def test_only_a_connection_that_was_dropped_without_a_cause_is_tried_again(first_line, dropped):
    assert launcher.was_dropped(255, f"{first_line}\nConnection closed by UNKNOWN port 65535") == dropped
