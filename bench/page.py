"""The page's frames while an answer streams, in a crowded swarm and a long chat: `python -m bench.page`.

One real peer with one thread writes the answers, beside a headless browser that has no GPU. In `crowded`,
its survey is padded to 50 peers and 50 sessions whose figures change each second, and the chat already has
200 messages, copies of a real exchange. The model is not sent those, so both cases stream the same answer.
A frame's time is that between two animation callbacks, which is 17 ms at best.
"""

import json
import random
import statistics
import time
from itertools import pairwise
from typing import Any

from playwright.sync_api import Browser, Page, Route, expect

from bench.browser import PROGRAMS, open_browser
from bench.recovery import MODEL
from bench.report import duration, parser_for, positive, print_heading, print_table
from bench.swarm import local_swarm

_PEERS, _MESSAGES, _TOKENS = 50, 200, 400
_QUESTION = "Write a Python function that sorts a list, and explain it in a numbered list."
_WATCH_FRAMES = """() => {
    window.frameTimes = [];
    const note = (time) => { frameTimes.push(time); requestAnimationFrame(note); };
    requestAnimationFrame(note);
}"""
_LENGTHEN_CHAT = """(turns) => {
    const name = Object.keys(localStorage).find((key) => key.includes("conversation"));
    const chat = JSON.parse(localStorage[name]);
    chat.turns = Array.from({ length: turns }, (_, id) => ({ ...chat.turns[0], id: `${id}` }));
    localStorage[name] = JSON.stringify({ ...chat, leftOut: turns });
}"""


def _crowded(survey: dict[str, Any]) -> dict[str, Any]:
    status, peers = survey["status"], survey["status"]["peers"]
    for index in range(_PEERS - len(peers)):
        start = index % (status["blocks"] - 5)
        figures = {"tokens_per_second": random.uniform(5, 50), "cache_prefix_bytes": random.randrange(10**8)}
        peers.append(peers[0] | figures | {"id": f"peer{index:06}", "start": start, "end": start + 5})
    for shown in survey["sessions"][:1]:
        copies = [shown["session"] | {"id": f"{index:08}"} for index in range(_PEERS)]
        survey["sessions"] = [shown | {"session": session} for session in copies]
    return survey


def _crowd(route: Route) -> None:
    route.fulfill(body=json.dumps(_crowded(route.fetch().json())), content_type="application/json")


def _ask(page: Page) -> None:
    page.locator("#message").fill(_QUESTION)
    page.keyboard.press("Enter")
    page.wait_for_selector('[aria-busy="true"]')
    page.wait_for_selector('[aria-busy="true"]', state="detached", timeout=300_000)


def measure(browser: Browser, address: str, *, crowded: bool) -> tuple[float, list[float]]:
    """The seconds that the page takes to open, and those of each frame."""
    with browser.new_context(viewport={"width": 1280, "height": 800}) as context:
        page = context.new_page()
        page.goto(address)
        page.get_by_text("Options").click()
        page.locator("#temperature").fill("0")
        page.locator("#limit").fill(str(_TOKENS))
        _ask(page)
        expect(page.locator(".unparsed")).to_have_count(0)
        page.evaluate(_LENGTHEN_CHAT, _MESSAGES // 2 if crowded else 1)
        if crowded:
            page.route("**/swarm?*", _crowd)
        began = time.monotonic()
        page.reload()
        page.locator("#peers li").nth(_PEERS - 1 if crowded else 0).wait_for()
        page.locator(".turn").nth(_MESSAGES // 2 - 1 if crowded else 0).wait_for()
        opening = time.monotonic() - began
        page.evaluate(_WATCH_FRAMES)
        _ask(page)
        times = page.evaluate("frameTimes")
        page.unroute_all(behavior="wait")
    return opening, [(after - before) / 1000 for before, after in pairwise(times)]


def main() -> None:
    parser = parser_for(__doc__)
    parser.add_argument("--rounds", type=positive, default=3)
    rounds, rows = parser.parse_args().rounds, []
    with local_swarm(MODEL) as swarm:
        peer = swarm.launch("auto", "--threads", "1", "--http", "127.0.0.1:0").wait_ready()
        for name in filter(PROGRAMS.get, PROGRAMS):
            with open_browser(name) as browser:
                runs = [
                    (crowded, measure(browser, peer.url, crowded=crowded))
                    for crowded in [False, True] * rounds
                ]
            for case in (False, True):
                frames = [frame for crowded, (_, each) in runs if crowded == case for frame in each]
                opening = statistics.median(seconds for crowded, (seconds, _) in runs if crowded == case)
                percentiles = statistics.quantiles(frames, n=100)
                figures = map(duration, (opening, percentiles[49], percentiles[98], max(frames)))
                rows.append([name, "crowded" if case else "plain", len(frames), *figures])
    print_heading(f"{rounds} rounds")
    print_table(["Browser", "Case", "Frames", "Opening", "Median frame", "99th percentile", "Longest"], rows)


if __name__ == "__main__":
    main()
