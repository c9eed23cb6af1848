from remote.monitor.auth import TICKET_VALID_S, Tickets


def test_a_ticket_runs_out():
    now = 0.0
    tickets = Tickets(lambda: now)
    first, second = tickets.issue("key", "/path"), tickets.issue("key", "/path")
    assert tickets.redeem(first, "/path") == "key"
    now = TICKET_VALID_S
    assert tickets.redeem(second, "/path") == ""
