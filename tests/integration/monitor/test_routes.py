"""The monitor over HTTP: keys, rights and the public routes."""

import base64
from urllib.parse import quote

import pytest
from prometheus_client.parser import text_string_to_metric_families

from remote.credentials.tokens import Token
from tests.support.waiting import until
from tests.support.web import Visitor


@pytest.fixture(scope="module")
def owner(head):
    return Visitor.of(head)


def add_user(head, name):
    token = head.add_user(name)
    return token, Visitor.of(head, token)


def text_of(log):
    return b"".join(base64.b64decode(data) for _, data in log["pieces"])


@pytest.mark.parametrize("path", ["/", "/api/v1/cluster", "/metrics", "/ui/overview", "/ui/jobs/abc/log"])
def test_without_a_key_routes_answer_401(owner, path):
    for headers in ({}, {"Authorization": "Bearer wrong"}, {"Authorization": "Bearer \xe9"}, {"Cookie": "a=b"}):
        answer = owner.ask(path, headers=headers)
        assert answer.status == 401
        assert b"xparl monitor" in answer.body


def test_the_key_is_not_the_token_and_neither_stands_for_the_other(head, owner):
    token = head.token()
    assert owner.key not in token
    assert owner.ask("/metrics", headers={"Authorization": f"Bearer {token}"}).status == 401
    assert "wrong token" in head.xparl("status", env={"XPARL_TOKEN": owner.key}, check=False).stderr


def test_no_cookie_is_set_or_opens_anything_and_no_file_records_the_key(head, owner):
    answer = owner.ask(f"/?key={owner.key}", headers={})
    assert (answer.status, answer.headers["Set-Cookie"]) == (200, None)
    assert owner.ask("/?key=wrong", headers={}).status == 401
    old_cookie = f"xparl_{Token.parse(head.token(), 'the token').master_key[:4].hex()}"
    answer = owner.ask("/ui/whoami", headers={"Cookie": f"{old_cookie}={owner.key}"})
    assert (answer.status, answer.headers["Set-Cookie"]) == (401, f"{old_cookie}=; Max-Age=0; Path=/")
    assert not [path for path in head.home.rglob("*") if path.is_file() and owner.key.encode() in path.read_bytes()]


def test_a_key_ends_with_its_token_for_good(head):
    _, first = add_user(head, "leaver")
    assert first.get("/ui/whoami")["user"] == "leaver"
    head.xparl("token", "revoke", "leaver")
    assert first.ask("/ui/whoami").status == 401
    _, second = add_user(head, "leaver")
    assert (first.ask("/ui/whoami").status, second.ask("/ui/whoami").status) == (401, 200)


def test_a_revoked_key_stops_at_once_and_its_token_gets_another(head):
    token = head.add_user("careless")
    first = Visitor.of(head, token)
    assert first.get("/ui/whoami")["user"] == "careless"
    head.xparl("monitor", "--revoke", env={"XPARL_TOKEN": token})
    assert [first.ask(path).status for path in ("/ui/whoami", "/metrics", "/api/v1/cluster")] == [401] * 3
    assert Visitor.of(head, token).get("/ui/whoami")["user"] == "careless"


def test_a_job_gets_no_key(head):
    said = head.script("""
        import subprocess, sys
        import remote

        @remote.remote_class
        class Asker:
            def ask(self):
                return subprocess.run([sys.executable, "-m", "remote", "monitor"], capture_output=True, text=True)

        remote.connect()
        print(Asker().ask())
    """).stdout
    assert "a job gets no key" in said
    assert "key=" not in said


def test_only_its_user_and_the_owner_read_or_end_a_job(head, owner, program):
    (token, user), (_, other) = add_user(head, "holder"), add_user(head, "onlooker")
    talker = program(head, "private", token)
    talker.say(b"for my eyes\n")
    job = f"/ui/jobs/{talker.job}"
    seen = other.get(job)
    assert (seen["job"]["user"], seen["mine"]) == ("holder", False)
    for part in ("log", "log.txt", "activity", "activity?stack=1"):
        assert [who.ask(f"{job}/{part}").status for who in (other, user, owner)] == [403, 200, 200]
    assert other.ask(f"{job}/cancel", "POST").status == 403
    assert user.get(job)["job"]["state"] == "running"
    assert user.ask(f"{job}/cancel", "POST").status == 200
    until(lambda: other.get(job)["job"]["state"] == "cancelled")
    assert other.get(job)["job"]["reason"] == "was cancelled by holder in the monitor"
    assert user.ask(f"{job}/log.txt").body == b"for my eyes\n"


def test_a_crashed_jobs_last_words_are_private_too(head, owner, program):
    _, other = add_user(head, "passer-by")
    talker = program(head, "doomed")
    talker.run("remote.call(talker.crash) and None")
    job = f"/ui/jobs/{talker.job}"
    until(lambda: owner.get(job)["job"]["state"] == "failed")
    assert "last words" in owner.get(job)["stderr"]
    assert b"last words" not in other.ask(job).body + other.ask("/api/v1/cluster").body


def test_a_ticket_is_good_for_one_download_while_its_key_lasts(head, program):
    (token, user), (_, other) = add_user(head, "reader"), add_user(head, "neighbour")
    job = f"/ui/jobs/{program(head, 'ticketed', token).job}"
    assert other.ask(f"{job}/ticket", "POST").status == 403
    first, second = (user.ask(f"{job}/ticket", "POST").json()["ticket"] for _ in range(2))
    assert user.ask(f"{job}/cancel?ticket={first}", "POST", headers={}).status == 401
    assert [user.ask(f"{job}/log.txt?ticket={first}", headers={}).status for _ in range(2)] == [200, 401]
    head.xparl("token", "revoke", "reader")
    assert user.ask(f"{job}/log.txt?ticket={second}", headers={}).status == 401


def test_others_see_and_find_neither_a_line_of_arguments_nor_a_constructors_error(head, owner):
    (token, user), (theirs, other) = add_user(head, "secretive"), add_user(head, "curious")
    env, lines = {"XPARL_TOKEN": token}, head.write("lines.txt", "--password hunter\n")
    command = head.xparl("submit", "--args_from", lines, "--", "false", env=env).stdout.strip()
    source = """
        import remote

        @remote.remote_class
        class Login:
            def __init__(self):
                raise ValueError("hunter")

        remote.connect()
        Login()
    """
    head.script(source, env=env, check=False)
    until(lambda: user.get("/ui/jobs?q=hunter&state=failed")["found"] == 2)
    (actor,) = (job["id"] for job in user.get("/ui/jobs?q=hunter&kind=actor")["jobs"])
    for path in (
        "/api/v1/cluster",
        "/ui/overview",
        "/ui/queue",
        "/ui/jobs",
        f"/ui/jobs/{command}",
        f"/ui/jobs/{actor}",
    ):
        until(lambda path=path: b"hunter" in user.ask(path).body and b"hunter" in owner.ask(path).body, path)
        assert "hunter" not in str(other.get(path)), path
    assert other.get("/ui/jobs?q=hunter")["found"] == 0
    assert b"hunter" not in owner.ask("/metrics").body
    assert other.get(f"/ui/jobs/{actor}")["job"]["reason"] == "failed in its constructor"
    assert "hunter" not in head.xparl("queue", "--all", env={"XPARL_TOKEN": theirs}).stdout


def test_the_cluster_route_gives_what_status_gives(head, owner, program):
    def steady(status):
        workers = [worker | {"cpu_percent": 0, "memory_used": 0} for worker in status["workers"]]
        return status | {"workers": workers, "shares": {share["user"]: share["running"] for share in status["shares"]}}

    talker = program(head, "listed")
    until(lambda: steady(owner.get("/api/v1/cluster")) == steady(head.status()))
    assert talker.job in [job["id"] for job in owner.get("/api/v1/cluster")["jobs"]]


def test_metrics_are_prometheus_text(head, owner, program):
    def scrape():
        families = text_string_to_metric_families(owner.ask("/metrics").body.decode())
        return {(one.name, *one.labels.values()): one.value for family in families for one in family.samples}

    program(head, "counted")
    until(lambda: scrape()["xparl_jobs", "running"] == 1)
    values = scrape()
    assert all(name.startswith("xparl_") for name, *_ in values)
    assert (values["xparl_master_up",], values["xparl_cpus",], values["xparl_workers", "ready"]) == (1, 2, 1)
    assert values["xparl_memory_bytes",] - values["xparl_memory_free_bytes",] == 1 << 30


def test_the_log_goes_on_where_it_left_off_and_skips_a_flood_that_the_download_keeps(head, owner, program):
    def after(log):
        return owner.get(f"{path}?offset={log['offset']}&following=1&storage={quote(log['storage'])}")

    talker = program(head, "chatty")
    path = f"/ui/jobs/{talker.job}/log"
    talker.say(b"one\n")
    first = until(lambda: (log := owner.get(path))["pieces"] and log)
    talker.say(b"two \xff\n")
    second = until(lambda: (log := after(first))["pieces"] and log)
    assert (text_of(first), text_of(second), second["afresh"]) == (b"one\n", b"two \xff\n", False)
    talker.run("[talker.say(b'x' * 999 + b'\\n') for _ in range(2000)] and talker.say(b'end')")
    until(lambda: owner.ask(f"{path}.txt").body == b"one\ntwo \xff\n" + (b"x" * 999 + b"\n") * 2000 + b"end")
    third = after(second)
    assert third["afresh"] and third["start"] > second["offset"]
    assert text_of(third).endswith(b"\nend") and len(text_of(third)) < 1_200_000


@pytest.mark.parametrize(
    ("path", "status", "text"),
    [
        ("/ui/jobs/nothing", 404, "there is no job"),
        ("/ui/jobs/" + "x" * 3000, 404, "there is no job"),
        ("/ui/jobs/%ff%00", 404, "there is no job"),
        ("/ui/workers/nothing", 404, "there is no worker"),
        ("/ui/jobs?page=-1", 400, "page must be a whole number"),
        ("/ui/jobs?sort=colour", 400, "sort must be one of"),
        ("/../server.py", 404, "Not Found"),
        ("/static/../server.py", 404, "Not Found"),
    ],
    ids=lambda value: str(value)[:24],
)
def test_a_bad_request_gets_a_clear_answer(owner, path, status, text):
    answer = owner.ask(path)
    assert answer.status == status
    assert text in answer.body.decode()


def test_connect_prints_the_clients_page_without_a_secret(head, owner):
    run = head.script("import remote; print(remote.connect().client_id)")
    assert f"http://{owner.where}/#/clients/{run.stdout.strip()}" in run.stderr
    assert owner.key not in run.stderr
