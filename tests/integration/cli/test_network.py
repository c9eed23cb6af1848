"""Which addresses a cluster uses, and what `doctor` says of them, on test hosts."""

import json

import pytest

from tests.support.hosts import Network
from tests.support.refusal import refusal


@pytest.fixture
def network(tmp_path):
    with Network(tmp_path) as made:
        yield made


def add_gpu(host, ip, default_route):
    """A second network interface, which leads nowhere."""
    host.run("ip", "link", "add", "eth1", "up", "type", "veth", "peer", "name", "loose")
    host.run("ip", "link", "set", "loose", "up")
    host.run("ip", "address", "add", f"{ip}/24", "dev", "eth1")
    if default_route:
        host.run("ip", "route", "add", "default", "dev", "eth1")


def drop(host, ports):
    host.run(
        "nft",
        f"table ip wall {{ chain input {{ type filter hook input priority 0; iif eth0 tcp dport {ports} drop; }}; }}",
    )


def doctor(host):
    result = host.xparl("doctor", "--json", check=False)
    failed = [finding for finding in json.loads(result.stdout) if finding["result"] == "failed"]
    assert result.returncode == bool(failed) and not result.stderr
    return failed


def test_with_two_interfaces_or_no_default_route_the_address_that_reaches_the_master_is_used(network):
    head, node, laptop = map(network.host, ("head", "node", "laptop"))
    add_gpu(node, "10.88.0.2", default_route=True)
    assert f"xparl connect --address {head.ip}:6006" in head.xparl("start").stdout
    head.address = "head:6006"
    node.join(head)
    assert {worker["hostname"]: worker["ip"] for worker in node.status()["workers"]} == {
        "head": head.ip,
        "node": node.ip,
    }
    node.xparl("connect", "--address", head.ip)
    assert len(node.status()["workers"]) == 3, "two names of one master are one cluster"
    laptop.xparl("login", head.address, input=head.token())
    assert doctor(laptop) == []
    assert "cannot be resolved" in refusal(laptop, "status", "--address", "misspelt:6006")


def test_the_masters_own_worker_is_reached_at_the_masters_address(network):
    head, laptop = network.host("head"), network.host("laptop")
    add_gpu(head, "10.88.0.1", default_route=True)
    head.start()
    laptop.login(head)
    assert doctor(laptop) == []


def test_host_keeps_the_cluster_off_other_interfaces(network):
    head, laptop = network.host("head"), network.host("laptop")
    add_gpu(head, "10.88.0.1", default_route=False)
    assert "cannot listen on port 6006 of 10.99.0.1" in refusal(head, "start", "--host", "10.99.0.1")
    head.start("--host", "10.88.0.1")
    assert doctor(head) == []
    assert "unreachable" in refusal(laptop, "login", head.address, input=head.token())


def test_doctor_names_blocked_job_ports_and_a_wrong_advertised_address(network):
    head, node, lost = map(network.host, ("head", "node", "lost"))
    head.start("--cpu_num", 0)
    assert "has no worker" in head.xparl("doctor").stdout
    node.join(head, "--port_range", "8000-8020")
    drop(node, f"!= {head.status()['workers'][0]['port']} tcp dport 8000-8020")
    lost.join(head, "--advertise", node.ip)
    blocked, astray = doctor(head)
    assert f"job port {node.ip}:80" in blocked["text"] and "open ports 8000-8020" in blocked["fix"]
    assert "on lost" in astray["subject"] and "--advertise" in astray["fix"]


def test_doctor_tells_a_blocked_master_from_a_bad_token(network):
    head, laptop = network.host("head"), network.host("laptop")
    head.start("--cpu_num", 0)
    laptop.xparl("login", head.address, input=head.xparl("token", "add", "leaver").stdout)
    head.xparl("token", "revoke", "leaver")
    assert "xparl login" in doctor(laptop)[0]["fix"]
    drop(head, 6006)
    assert "firewall" in doctor(laptop)[0]["fix"]
