"""The page in headless Chromium, on real peers."""

import re
import shutil

import pytest
from playwright.sync_api import expect, sync_playwright

from bench.swarm import local_swarm
from peerd.daemon.settings.peer_settings import default_name
from peerd.protocol.membership.naming import label_of
from tests.product.harness import PATIENCE_SECONDS, launch_rigged, rig, start_rigged, wait_held, wait_until

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser")
FLAGS = [
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
]
KEY = "the-key-of-this-test"
MARKUP = "<img src=x onerror=alert(1)><b>hi</b>"
ANSWER_TOKENS = 60

pytestmark = pytest.mark.skipif(not CHROMIUM, reason="Chromium is not installed")


def label(peer):
    return label_of(peer.id, default_name())


class Viewer:
    def __init__(self, page):
        self.page = page
        self.answer = page.locator(".answer").last
        self.faults = []
        page.on("pageerror", lambda error: self.faults.append(error.message))
        page.on("console", lambda line: "Content Security" in line.text and self.faults.append(line.text))

    def unlock(self, key):
        self.page.get_by_label("API key").fill(key)
        self.page.keyboard.press("Enter")

    def ask(self, text):
        self.page.get_by_role("button", name="New chat").click()
        self.page.keyboard.insert_text(text)
        self.page.keyboard.press("Enter")

    def row(self, peer):
        return self.page.locator("#peers li", has_text=peer.id[-6:])

    def whole_answer(self):
        expect(self.answer.locator(".footnote")).to_contain_text(f"{ANSWER_TOKENS} tokens")
        return self.answer.locator(".content").evaluate(
            "node => [...node.childNodes].map(child => child.data ?? '').join('')"
        )


@pytest.fixture
def viewer():
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=CHROMIUM, args=FLAGS)
        page = browser.new_page(viewport={"width": 360, "height": 740})
        page.set_default_timeout(PATIENCE_SECONDS * 1000)
        expect.set_options(timeout=PATIENCE_SECONDS * 1000)
        yield Viewer(page)
        browser.close()


def test_a_chat_goes_on_through_a_failover_and_the_page_tells_of_each_loss(tiny_model, viewer):
    page, answer = viewer.page, viewer.answer
    with local_swarm(tiny_model) as swarm:
        entry = launch_rigged(swarm, "0:3", "--http", "127.0.0.1:0", PEERD_API_KEY=KEY).wait_ready()
        tails = start_rigged(swarm, "3:6", "3:6")
        url = re.search(r"http://127\.0\.0\.1:\d+", entry.log)[0]
        assert "default-src 'none'" in page.goto(url).headers["content-security-policy"]

        viewer.unlock("a-wrong-key")
        expect(page.get_by_text("The peer refused that key.")).to_be_visible()
        viewer.unlock(KEY)
        expect(page.locator("#coverage li")).to_have_text(["1 only", "2 peers"])
        expect(viewer.row(entry)).to_contain_text("no spare")

        page.get_by_text("Options").click()
        page.get_by_label("Temperature").fill("0")
        page.get_by_label("Token limit").fill(str(ANSWER_TOKENS))
        viewer.ask(MARKUP)
        undisturbed = viewer.whole_answer()
        expect(page.locator(".question")).to_have_text(MARKUP)
        expect(page.locator("#log :is(img, b)")).to_have_count(0)

        def scrape(name):
            text = page.request.get(f"{url}/metrics", headers={"Authorization": f"Bearer {KEY}"}).text()
            return float(re.search(rf"^peerd_{re.escape(name)} (.*)", text, re.MULTILINE)[1])

        # The head stops in mid-answer, so that the tail dies at a known point.
        midway = wait_until(lambda: scrape("prompt_tokens_total")) + ANSWER_TOKENS // 2
        rig(entry, hold=midway)
        viewer.ask(MARKUP)
        wait_held(entry)
        expect(page.locator("#peers .leg")).to_have_count(2)
        victim, spare = tails if viewer.row(tails[0]).locator(".leg").count() else tails[::-1]
        expect(page.locator("#sessions .bar")).to_have_text([label(entry), label(victim)])
        viewer.row(spare).locator(".name").select_text()
        victim.kill()
        expect(viewer.row(victim)).to_contain_text("gone")
        rig(entry, hold=None)

        assert viewer.whole_answer() == undisturbed
        expect(answer.locator(".reroute")).to_contain_text(f"from {label(victim)} to {label(spare)}")
        expect(viewer.row(spare).locator(".leg")).to_have_text("3:6")
        expect(viewer.row(spare)).to_contain_text("no spare")
        assert page.evaluate("getSelection().toString()") == label(spare)
        assert page.evaluate("document.documentElement.scrollWidth <= innerWidth")
        assert wait_until(lambda: scrape("reroutes_total")) == 1

        rig(spare, hold=midway)
        viewer.ask(MARKUP)
        wait_held(spare)
        page.get_by_role("button", name="Stop").click()
        expect(answer).to_contain_text("Stopped.")
        rig(spare, hold=None)
        wait_until(lambda: scrape("sessions") == 0)

        viewer.ask("word " * 2048)
        expect(answer.get_by_role("alert")).to_contain_text("2048 tokens")
        expect(page.get_by_label("Message")).to_have_value("word " * 2048)

        spare.kill()
        expect(page.get_by_role("status")).to_contain_text("3 blocks missing")
        assert page.request.get(f"{url}/ready").status == 503
        entry.kill()
        expect(page.get_by_text("This peer is not answering")).to_be_visible()
    assert viewer.faults == []
