"""Batch commands in the monitor."""

import re
import sys

import pytest
from playwright.sync_api import expect

from tests.support.browser import MARKUP, chromium_path, panel
from tests.support.waiting import until
from tests.support.web import Visitor

needs_browser = pytest.mark.skipif(not chromium_path(), reason="needs chromium on PATH")
expect.set_options(timeout=40_000)


def submit(machine, token, *args):
    return machine.xparl("submit", *args, env={"XPARL_TOKEN": token, "WANDB_API_KEY": "secret"}).stdout.split()


def test_only_its_user_and_the_owner_see_a_commands_arguments_and_rerun_it(head):
    tokens = [head.add_user("author"), head.add_user("stranger"), None]
    author, stranger, owner = (Visitor.printed_by(head, token) for token in tokens)
    (job,) = submit(head, tokens[0], "--host", "nowhere", "--", "echo", "a secret", "caf\udce9")
    path = f"/ui/jobs/{job}"
    assert author.get(path)["command"] == owner.get(path)["command"] == "echo 'a secret' 'caf\\xe9'"
    for shown in (path, "/ui/queue", "/ui/jobs", "/api/v1/cluster"):
        body = stranger.ask(shown).body
        assert job.encode() in body
        assert b"a secret" not in body
    assert author.ask(f"{path}/rerun", "POST").status == 409
    assert [visitor.ask(f"{path}/cancel", "POST").status for visitor in (stranger, author)] == [403, 200]
    assert stranger.ask(f"{path}/rerun", "POST").status == 403
    (copy,) = {visitor.ask(f"{path}/rerun", "POST").json()["id"] for visitor in (owner, author)}
    assert [(job["id"], job["user"]) for job in author.get("/ui/jobs?state=queued")["jobs"]] == [(copy, "author")]
    head.xparl("cancel", copy)


@needs_browser
def test_a_command_is_followed_to_its_own_page_cancelled_and_rerun(head, visit):
    token = head.add_user("ann")
    page = visit(Visitor.of(head, token), "#/queue")
    head.write("index.html", "<h1>Served by the job</h1>")
    serve = 'exec "$0" -m http.server --bind 127.0.0.1 "$XPARL_PORT"'
    (job,) = submit(
        head, token, "--name", MARKUP, "--time_limit", "5m", "--", "sh", "-c", serve, sys.executable, MARKUP
    )
    expect(panel(page, "Shares").get_by_role("row", name="ann")).to_be_visible()
    panel(page, "Running commands").get_by_role("link", name=MARKUP).click()
    expect(panel(page, "Command")).to_contain_text(f"'{MARKUP}'")
    expect(panel(page, "Details")).to_contain_text("Time limit5 min")
    with page.context.expect_page() as opened:
        page.get_by_role("link", name="Open its page").click()
    expect(opened.value.get_by_role("heading")).to_have_text("Served by the job")
    assert not page.context.cookies() and opened.value.evaluate("localStorage.length") == 0
    opened.value.close()
    expect(page.locator(".actions button")).to_have_text(["Cancel job"])
    page.get_by_role("button", name="Cancel job").click()
    page.get_by_role("button", name="Yes, end it now").click()
    expect(page.locator(".heading .badge")).to_have_text("cancelled")
    expect(page.get_by_role("link", name="Open its page")).to_have_count(0)

    onlooker = visit(Visitor.of(head, head.add_user("bob")), f"#/jobs/{job}")
    expect(panel(onlooker, "Log")).to_contain_text("Only ann")
    expect(onlooker.locator("main button").or_(panel(onlooker, "Command"))).to_have_count(0)

    page = visit(Visitor.of(head, token), "#/queue")
    panel(page, "History").get_by_role("link", name="All ended commands").click()
    page.get_by_role("link", name=MARKUP).click()
    page.get_by_role("button", name="Rerun").click()
    expect(page.locator(".heading .badge")).to_have_text("running")
    copy = page.locator(".heading code").inner_text()
    expect(panel(page, "Details")).to_contain_text(f"Rerun of{job}")
    expect(page.locator(".notice.warn")).to_contain_text(re.compile("This rerun goes without .*WANDB_API_KEY"))
    page.go_back()
    expect(panel(page, "Details")).to_contain_text(f"Rerun as{copy}")
    expect(page.locator(".actions button")).to_have_count(0)
    page.go_back()
    expect(page.get_by_role("link", name="was rerun").first).to_have_attribute("href", f"#/jobs/{copy}")
    assert not page.locator("main img, main b").count()
    head.xparl("cancel", copy)


@pytest.mark.long
@needs_browser
def test_a_hundred_thousand_waiting_jobs_are_all_counted_and_hide_no_other_user(machine, visit):
    machine.start("--cpu_num", 1, monitor=True)
    visitor, many, few = Visitor.of(machine), machine.add_user("many"), machine.add_user("few")
    submit(machine, many, "--name", "sweep", "--array", "1-100001", "--", "sleep", "1000")
    until(lambda: visitor.get("/ui/queue")["running"], "the first to start")
    last = submit(machine, few, "--name", "check", "--array", "1-10", "--", "true")[-1]
    page = visit(visitor, "#/queue")
    rows = panel(page, "Shares").locator("tbody tr")
    expect(rows).to_have_text([re.compile("few next0%.*10$"), re.compile("many100%.*1100,000$")])
    expect(panel(page, "Waiting").locator("li")).to_contain_text(
        ["few", "sweep 5,000 jobs", "95,000 more jobs of many"]
    )
    assert len(visitor.ask("/ui/queue").body) < 10_000
    assert {holder["user"]: holder["queued"] for holder in visitor.get("/ui/overview")["holders"]} == {
        "many": 100_000,
        "few": 10,
    }
    page.set_viewport_size({"width": 360, "height": 700})
    assert page.evaluate("document.documentElement.scrollWidth <= innerWidth")
    page.evaluate(f"location.hash = '#/jobs/{last}'")
    expect(page.locator(".notice")).to_contain_text("number 10 of few's 10 waiting job(s), and few goes next")
