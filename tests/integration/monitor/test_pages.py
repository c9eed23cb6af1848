"""The pages, in a real browser against a real cluster. No test reloads one."""

import re

import pytest
from playwright.sync_api import expect

from remote.protocol.records import Ending, GpuLoad
from remote.resources import GIB, UNIT
from tests.support.browser import MARKUP, chromium_path, panel
from tests.support.fake_members import Crowd
from tests.support.waiting import until
from tests.support.web import Visitor

pytestmark = pytest.mark.skipif(not chromium_path(), reason="needs chromium on PATH")
expect.set_options(timeout=40_000)


def test_an_actor_appears_logs_and_is_cancelled_and_its_markup_stays_text(head, visit, program):
    page = visit(Visitor.of(head), "#/jobs")
    expect(page.get_by_role("heading", name="Jobs")).to_be_visible()
    talker = program(head, MARKUP)
    page.get_by_role("link", name=MARKUP).click()
    expect(page.get_by_role("heading", level=1)).to_have_text(MARKUP)
    talker.say(MARKUP.encode() + b"\n10%\r50%\r\x1b[32m100%\x1b[0m\r\ncaf\xc3")
    expect(page.get_by_role("log")).to_contain_text("caf")
    talker.say(b"\xa9\n")
    expect(page.get_by_role("log").locator("div div")).to_have_text([MARKUP, "100%", "café"])
    with page.expect_download() as download:
        page.get_by_role("button", name="Download").click()
    assert download.value.path().read_bytes().endswith("\r\ncafé\n".encode())

    talker.run("remote.call(talker.ponder) and None")
    expect(panel(page, "Current method")).to_contain_text("ponderrunning for")
    expect(panel(page, "Memory in use")).to_contain_text("MiB1 GiB booked")
    page.get_by_role("button", name="Show stack").click()
    expect(panel(page, "Python stack")).to_contain_text("in ponder")

    page.get_by_role("button", name="Cancel job").dblclick()
    page.get_by_role("button", name="Keep it").click()
    assert head.status()["job_counts"]["running"] == 1
    page.get_by_role("button", name="Cancel job").click()
    page.get_by_role("button", name="Yes, end it now").click()
    expect(page.locator(".notice")).to_contain_text("in the monitor")
    expect(page.locator(".heading .badge")).to_have_text("cancelled")
    expect(page.get_by_role("log")).to_contain_text("café")
    assert not page.locator("main img, main b").count()
    page.get_by_role("link", name="Overview").click()
    expect(panel(page, "Recent events")).to_contain_text(f"{MARKUP} ({talker.job}) was cancelled")
    assert not page.locator("main img, main b").count()


def test_the_log_follows_its_end_unless_the_reader_has_scrolled_up(head, visit, program):
    talker = program(head, "counter")
    page = visit(Visitor.of(head), f"#/jobs/{talker.job}")
    page.set_viewport_size({"width": 1280, "height": 1400})
    log = page.get_by_role("log")
    for first in (0, 200):
        talker.say("".join(f"line {n}\n" for n in range(first, first + 200)).encode())
        expect(log.get_by_text(f"line {first + 199}")).to_be_in_viewport()
    log.get_by_text("line 100").scroll_into_view_if_needed()
    talker.say(b"more\n" * 200 + b"the last\n")
    expect(log).to_contain_text("the last")
    expect(log.get_by_text("line 100")).to_be_in_viewport()


def test_a_log_looks_as_in_a_terminal_whatever_a_progress_bar_has_written(head, visit, program):
    talker = program(head, "trainer")
    talker.say(b"\x1b]0;title\x07\x1b[1;38;2;1;2;3mfirst\x1b(B\x1b[m line\nstart" + b"x" * 5000 + b"end\n")
    talker.say(b"abcdef\rXY\nabcdef\r\x1b[Kz\nab\bc\td\n")
    bars = "b'\\repoch %d\\n\\r%s %d\\x1b[A' % (n // 1000, b'#' * 500, n)"
    talker.run(f"talker.say(b''.join({bars} for n in range(3000)))")
    talker.run("talker.say(b'\\n\\n' + b''.join(b'\\r%s %d' % (b'=' * 500, n) for n in range(5000)))")
    talker.say(b"\nlast\x1b[3")
    page = visit(Visitor.of(head), f"#/jobs/{talker.job}")
    log = page.get_by_role("log")
    expect(log).to_contain_text("last")
    talker.say(b"1m!\n")
    expect(log).to_contain_text("last!")
    log.evaluate("box => box.scrollTop = 0")
    expect(log).to_contain_text("first line")
    assert log.locator("div div").all_text_contents() == [
        *("first line", f"start{'x' * 5000}end", "XYcdef", "z", "ac      d"),
        *("epoch 2", f"{'#' * 500} 2999", f"{'=' * 500} 4999", "last!"),
    ]
    expect(log.get_by_text("first", exact=True)).to_have_css("color", "rgb(1, 2, 3)")


def test_a_long_log_is_scrolled_to_its_start_and_back_with_only_a_part_in_the_page(head, visit, program):
    def scroll(to, until_line):
        def step():
            lines = log.evaluate(
                f"box => (box.scrollTop = {to}, [...box.firstChild.children].map(line => line.textContent))"
            )
            first = int(lines[0].split()[0])
            whole = lines[:-1]  # a page can end within a line
            assert whole == [f"{number} is a line, café" for number in range(first, first + len(whole))]
            assert len(lines) < 15_000
            return until_line in (first, first + len(lines) - 1)

        until(step, f"line {until_line}")

    talker = program(head, "lengthy")
    talker.run("talker.say(''.join(f'{n} is a line, caf\\xe9\\n' for n in range(18_000)).encode())")
    page = visit(Visitor.of(head), f"#/jobs/{talker.job}")
    log = page.get_by_role("log")
    expect(log).to_contain_text("17999 is")
    scroll(0, until_line=0)
    scroll("box.scrollHeight", until_line=17_999)
    page.get_by_role("button", name="Start", exact=True).click()
    expect(log.locator("div div").first).to_have_text("0 is a line, café")


def test_the_header_follows_the_key_and_signing_out_ends_every_tab(head, visit):
    first = visit(Visitor.of(head, head.add_user("early")))
    expect(first.locator(".whoami")).to_contain_text("early @")
    second = visit(late := Visitor.of(head, head.add_user("late")))
    expect(first.locator(".whoami")).to_contain_text("late @")
    third = first.context.new_page()
    third.goto(f"http://{late.where}/?key=wrong")
    expect(third.get_by_role("alert")).to_contain_text("You are signed out")
    third.goto(f"http://{late.where}/")
    expect(third.locator(".whoami")).to_contain_text("late @")
    second.get_by_role("button", name="Sign out").click()
    for page in (first, second, third):
        expect(page.get_by_role("alert")).to_contain_text("You are signed out")
        expect(page.locator("main")).to_be_empty()
    assert first.evaluate("localStorage.length") == 0


def test_a_list_shows_a_long_item_and_an_old_date_and_a_refusal_goes_with_its_cause(head, visit):
    item = " ".join(f"--option{number} value" for number in range(12))
    lines = head.write("long.txt", item)
    job = head.xparl("submit", "--host", "nowhere", "--args_from", lines, "--", "true").stdout.strip()
    page = visit(Visitor.of(head), "#/clients")

    def much_later(route):
        route.fulfill(json=route.fetch().json() | {"now": 4e9})

    page.route("**/ui/jobs?*", much_later)
    page.evaluate(f"location.hash = '#/jobs?q={job}'")
    cell = page.locator("tbody td").first
    expect(cell).to_contain_text(item)
    assert cell.evaluate("cell => cell.scrollWidth <= cell.clientWidth")
    expect(page.locator("tbody time")).to_have_text(re.compile(r"\d+ \w+ \d{4}, \d\d:\d\d"))
    page.route("**/cancel?*", lambda route: route.fulfill(status=502, json={"error": "the disk is full"}))
    cell.get_by_role("link").click()
    page.get_by_role("button", name="Cancel job").click()
    page.get_by_role("button", name="Yes, end it now").click()
    expect(page.locator("main")).to_contain_text("It was not cancelled: the disk is full")
    head.xparl("cancel", job)
    expect(page.locator(".heading .badge")).to_have_text("cancelled")
    assert "the disk is full" not in page.locator("main").inner_text()


def test_it_works_by_keyboard(head, visit, program):
    def tab_to(target):
        for _ in range(40):
            page.keyboard.press("Tab")
            if target.evaluate("node => node === document.activeElement"):
                return
        pytest.fail(f"Tab never reached {target}")

    program(head, "bystander")
    talker = program(head, "chosen")
    page = visit(Visitor.of(head))
    expect(panel(page, "CPUs")).to_be_visible()
    page.keyboard.press("3")
    expect(page.get_by_role("link", name="bystander")).to_be_visible()
    page.keyboard.press("/")
    page.keyboard.type("chosen", delay=20)
    expect(page.locator("tbody tr")).to_have_count(1)
    expect(page.get_by_role("searchbox")).to_be_focused()
    expect(page.get_by_role("searchbox")).to_have_value("chosen")
    tab_to(page.get_by_role("link", name="chosen"))
    page.keyboard.press("Enter")
    tab_to(page.get_by_role("button", name="Cancel job"))
    page.keyboard.press("Enter")
    talker.say(b"an update in between\n")
    expect(page.get_by_role("log")).to_contain_text("in between")
    page.keyboard.press("Enter")
    expect(page.get_by_role("button", name="Cancel job")).to_be_focused()
    talker.say(b"two presses do not end it\n")
    page.keyboard.press("Enter")
    page.keyboard.press("Shift+Tab")
    page.keyboard.press("Enter")
    expect(page.locator(".heading .badge")).to_have_text("cancelled")


def test_a_clients_page_lists_its_actors_and_a_revoked_user_is_signed_out(head, visit, program):
    token = head.add_user("guest")
    program(head, "of the owner")
    talker = program(head, "of the guest", token)
    fragment = talker.run("remote.client.get_global_client().monitor_url").partition("#")[2]
    page = visit(Visitor.of(head, token), f"#{fragment}")
    expect(page.get_by_role("heading", level=1)).to_have_text("talk.py")
    expect(page.locator("tbody a")).to_have_text(["of the guest"])
    page.get_by_role("link", name="Clients").click()
    expect(page.locator("tbody tr")).to_have_count(2)
    page.get_by_role("link", name="Jobs").click()
    page.get_by_role("link", name="of the owner").click()
    expect(panel(page, "Log")).to_contain_text("and the cluster's owner can read it")
    expect(page.locator("main button")).to_have_count(0)
    head.xparl("token", "revoke", "guest")
    expect(page.get_by_role("alert")).to_contain_text("You are signed out")
    expect(page.locator("main")).to_be_empty()


def test_a_killed_worker_shows_as_dead_and_a_killed_master_as_down_until_it_is_back(machine, visit, program):
    port = int(machine.start("--cpu_num", 1, monitor=True).partition(":")[2])
    talker, visitor = program(machine, "victim"), Visitor.of(machine)
    page = visit(visitor, "#/workers")
    expect(page.locator("article .badge")).to_have_text("ready")
    machine.daemons("worker")[0].kill()
    expect(page.locator("article .badge")).to_have_text("dead")
    page.get_by_role("link", name="Overview").click()
    expect(panel(page, "Recent events")).to_contain_text(f"victim ({talker.job}) was lost")
    until(lambda: any(b"was lost" in path.read_bytes() for path in machine.home.rglob("events.json")))
    oldest = visitor.get("/ui/overview")["history"]["samples"][0]

    machine.daemons("master")[0].kill()
    expect(page.get_by_role("alert")).to_contain_text("The master is down")
    machine.start("--cpu_num", 3, port=port, monitor=True)
    expect(panel(page, "CPUs")).to_contain_text("3 free of 3")
    expect(page.get_by_role("alert", include_hidden=True)).to_be_empty()
    expect(panel(page, "Workers").locator(".badge")).to_have_text("dead")
    expect(panel(page, "Recent events")).to_contain_text(f"victim ({talker.job}) was lost")
    assert visitor.get("/ui/overview")["history"]["samples"][0] == oldest
    machine.daemons("worker")[0].terminate()
    expect(panel(page, "Recent events").locator(".badge").first).to_have_text("left")
    expect(panel(page, "Workers").locator(".badge")).to_have_text(["dead"])
    assert [worker["state"] for worker in visitor.get("/ui/workers")["workers"]] == ["dead", "left"]
    assert len(machine.daemons("monitor")) == 1


def test_workers_that_are_too_many_to_draw_are_counted_and_can_be_found(machine, visit):
    machine.start("--cpu_num", 0, "--worker_timeout", 120, monitor=True)
    with Crowd(machine.address, machine.token()) as crowd:
        for number in range(1, 204):
            crowd.add_worker(f"node-{number}", cpus=1)
        page = visit(Visitor.of(machine), "#/workers")
        expect(page.get_by_text("Search to find the other 3 workers.")).to_be_visible()
        expect(page.locator("article")).to_have_count(200)
        page.get_by_role("searchbox").fill("node-203")
        expect(page.locator("article h2")).to_have_text(["node-203"])
        page.get_by_role("link", name="Overview").click()
        expect(page.locator(".tiles a")).to_have_count(203)
        expect(page.locator(".tiles small")).to_have_text("each fills as it is booked")


@pytest.mark.long
def test_a_hundred_workers_and_five_thousand_jobs_can_be_searched_filtered_and_sorted(machine, visit):
    machine.start("--cpu_num", 0, "--worker_timeout", 120, monitor=True)
    visitor = Visitor.of(machine)
    with Crowd(machine.address, machine.token()) as crowd:
        crowd.gpus["node-1/1"] = GpuLoad("node-1/1", outside=20 * GIB, used=20 * GIB, utilisation=50, temperature=61)
        for number in range(1, 101):
            crowd.add_worker(f"node-{number}", cpus=30, gpus=2 if number == 1 else 0)
        page = visit(visitor, "#/workers")
        expect(page.locator("article")).to_have_count(100)
        expect(page.locator(".gpu").last).to_contain_text("HBM361 °CBusy50%Memory20 / 80 GiBoutside process: 20 GiB")
        crowd.submit("Brief", 1998, ending=Ending("crashed", "exited with code 1"), cpu=UNIT)
        until(lambda: visitor.get("/ui/overview")["counts"].get("failed") == 1998, timeout=90)
        crowd.submit("Rollout", 3000, cpu=UNIT)
        crowd.submit("Learner", 2, gpu=UNIT)
        expect(page.locator(".gpu").first).to_contain_text("Learner")
        page.get_by_role("button", name="Needs a look").click()
        expect(page.locator("article h2")).to_have_text(["node-1"])

        page.get_by_role("link", name="Overview").click()
        expect(panel(page, "CPUs")).to_contain_text("0 free of 3,000")
        expect(panel(page, "Waiting")).to_contain_text("a process outside the cluster holds 20 GiB")
        assert b'xparl_gpu_temperature_celsius{gpu="1",host="node-1"' in visitor.ask("/metrics").body

        page.get_by_role("link", name="Jobs", exact=True).click()
        expect(page.locator(".pager")).to_contain_text("5,000 jobs")
        page.get_by_role("button", name="Next").click()
        expect(page.locator(".pager")).to_contain_text("Page 2 of 100")
        page.get_by_role("button", name="GPUs").click()
        expect(page.locator("tbody a").first).to_have_text("Learner")
        page.get_by_role("button", name="failed").click()
        expect(page.locator(".pager")).to_contain_text("1,998 jobs")
        expect(page.locator("tbody tr").first).to_contain_text("exited with code 1")
        page.get_by_role("button", name="All").click()
        page.get_by_role("searchbox").fill("ROLL node-100")
        expect(page.locator("tbody tr")).to_have_count(30)
        found = visitor.get(f"/ui/workers?q={visitor.get('/ui/whoami')['user']}+rollout+10")["workers"]
        assert [worker["hostname"] for worker in found] == ["node-10"]

        crowd.gpus["node-1/1"] = GpuLoad("node-1/1", silent=True)
        page.get_by_role("link", name="Overview").click()
        expect(panel(page, "Workers")).to_contain_text("node-1 has lost GPU 1")
        expect(panel(page, "GPUs")).to_contain_text("0 free of 2")
        expect(panel(page, "Recent events")).to_contain_text("exited with code 1 +1,997 alike")
        expect(panel(page, "Recent events")).to_contain_text("a worker joined")

        page.set_viewport_size({"width": 360, "height": 700})
        for name, mark in (("Overview", ".tiles"), ("Workers", "article"), ("Jobs", ".pager"), ("Clients", "table")):
            page.get_by_role("link", name=name, exact=True).click()
            expect(page.locator(mark).first).to_be_visible()
            assert page.evaluate("document.documentElement.scrollWidth <= innerWidth"), name
