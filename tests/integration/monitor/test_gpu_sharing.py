"""Shared GPUs and draining workers, in the monitor's API, metrics and pages."""

import time
from types import SimpleNamespace

import pytest
from playwright.sync_api import expect
from prometheus_client.parser import text_string_to_metric_families

from remote.protocol.records import GpuLoad, Throttle
from remote.resources import UNIT
from tests.support.browser import MARKUP, chromium_path, panel
from tests.support.fake_members import Crowd
from tests.support.waiting import until
from tests.support.web import Visitor

needs_browser = pytest.mark.skipif(not chromium_path(), reason="needs chromium on PATH")
expect.set_options(timeout=40_000)


@pytest.fixture(scope="module")
def scene(head):
    """Both GPUs of `node` are shared; the second has five high jobs, and no signal. The worker is draining."""

    def gpus():
        return next((one["cards"] for one in visitor.get("/api/v1/cluster")["workers"] if one["cards"]), [])

    visitor, ends_at = Visitor.of(head, head.add_user("screen")), int(time.time()) + 7500
    with Crowd(head.address, head.token()) as crowd:
        crowd.gpus["node/0"] = GpuLoad("node/0", throttle=Throttle("sharing", 0.4, 0.97, "runs in the gaps"))
        crowd.gpus["node/1"] = GpuLoad("node/1", throttle=Throttle("no_signal", 0.05, None, "is held back"))
        crowd.add_worker("node", gpus=2, origin=f"ssh:{MARKUP}", ends_at=ends_at)
        ids = []
        for label, count, priority in (("Trainer", 1, "high"), ("Server", 5, "high"), (MARKUP, 2, "low")):
            ids.extend(crowd.submit(label, count, gpu=UNIT // 8 if count == 5 else UNIT, priority=priority))
            until(lambda: sum(len(gpu["jobs"]) for gpu in gpus()) == len(ids), f"{label} to be placed")
        until(lambda: all(gpu["throttle"] for gpu in gpus()), "the throttles")
        head.xparl("drain", "node")
        until(lambda: b'state="draining"} 1' in visitor.ask("/metrics").body, "the worker to drain")
        yield SimpleNamespace(visitor=visitor, gpus=gpus(), high=ids[0], lows=ids[-2:], ends_at=ends_at)


def test_the_api_names_a_gpus_high_and_low_job_and_its_throttle(scene):
    first, second = scene.gpus
    assert first["high"] == [scene.high] and sorted(first["low"] + second["low"]) == sorted(scene.lows)
    assert first["throttle"] == {"state": "sharing", "share": 0.4, "speed": 0.97, "note": "runs in the gaps"}


def test_the_metrics_give_the_throttle_and_leave_out_what_is_unknown(scene):
    def values(name, *labels):
        return {tuple(map(one.labels.get, labels)): one.value for one in samples[f"xparl_{name}"]}

    text = scene.visitor.ask("/metrics").body.decode()
    samples = {family.name: family.samples for family in text_string_to_metric_families(text)}
    assert values("gpu_low_share_ratio", "gpu") == {("0",): 0.4, ("1",): 0.05}
    assert values("gpu_high_speed_ratio", "gpu") == {("0",): 0.97}
    assert values("gpu_throttle_info", "gpu", "state") == {("0", "sharing"): 1, ("1", "no_signal"): 1}
    assert [values("gpu_jobs", "gpu", "priority")["1", each] for each in ("high", "normal", "low")] == [5, 0, 1]
    assert values("worker_info", "host", "state", "origin")["node", "draining", f"ssh:{MARKUP}"] == 1
    assert values("worker_end_time_seconds", "host") == {("node",): scene.ends_at}


@needs_browser
def test_the_pages_show_who_shares_a_gpu_and_a_worker_that_drains(scene, visit):
    page = visit(scene.visitor)
    expect(panel(page, "Shared GPUs").locator("tbody tr")).to_have_text(
        [f"node GPU 0Trainer97%{MARKUP}40%", f"node GPU 1Serverunknown{MARKUP}5%"]
    )
    expect(panel(page, "Workers").locator("li")).to_contain_text(["ends in 2 h", "GPU 1 that is held back"])
    page.get_by_role("link", name="2 GPUs").click()
    expect(page.locator("article .title")).to_contain_text([f"nodedraining8 jobsssh:{MARKUP}ends in 2 h"])
    first, second = page.locator(".gpu").first, page.locator(".gpu").last
    expect(first).to_contain_text("High's speed97% of aloneLow's share40% of time")
    expect(second).to_contain_text("High's speedunknownLow's share5% of timeThe low job is held back.")
    expect(second.locator(".badge")).to_have_text(["high", "high", "high", "low"])
    page.set_viewport_size({"width": 360, "height": 700})
    assert page.evaluate("document.documentElement.scrollWidth <= innerWidth")
    first.get_by_role("link", name=MARKUP).click()
    expect(page.locator(".heading .badge")).to_have_text(["running", "low"])
    expect(panel(page, "Sharing GPU 0")).to_contain_text("high Trainer")
    page.evaluate("location.hash = '#/jobs?q=high'")
    expect(page.locator("tbody .badge.high")).to_have_count(6)
    assert not page.locator("main img, main b").count()
