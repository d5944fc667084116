"""What the page shows of a swarm, and the remedies that it offers, run for real."""

import os
import re
import signal
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

from playwright.sync_api import expect

from bench.swarm import clean_environment
from peerd.protocol import limits
from peerd.protocol.membership.naming import label_of
from tests.page.viewer import ENTRY_LIMIT, HTTP, save_reciter
from tests.product.harness import launch_rigged, rig, status_at, swarmctl, wait_held

KEY = "the-key-of-this-test"
UNITS = {"B": 1, "kB": 1e3, "MB": 1e6, "GB": 1e9}


@contextmanager
def in_a_terminal(command, folder):
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    environment = clean_environment() | {"PATH": path, "TMPDIR": str(folder), "PEERD_LISTEN": "127.0.0.1:0"}
    with subprocess.Popen(command, shell=True, env=environment, start_new_session=True) as shell:
        try:
            yield shell
        finally:
            if shell.poll() is None:
                os.killpg(shell.pid, signal.SIGKILL)


def remedy(viewer, purpose):
    viewer.look_at("Swarm")
    item = viewer.page.locator("#remedies li", has_text=purpose)
    return viewer.copy(item.get_by_role("button"))


def test_a_loading_peer_takes_its_key_and_says_what_it_is_doing(swarm, viewer):
    page = viewer.page
    first = launch_rigged(swarm, "0:3", "--name", "attic", *HTTP).wait_ready()
    (first.state_dir.parent / "peer-1.hold").write_text("0")
    second = launch_rigged(swarm, "3:6", *HTTP, "--name", "den", PEERD_API_KEY=KEY)
    wait_held(second)

    viewer.open(first)
    viewer.look_at("Swarm")
    expect(page.locator("#arriving")).to_contain_text(re.compile(r"den#\w+ is bringing blocks 3:6"))
    expect(page.locator("#peers .claim:visible")).to_contain_text("3:6")
    expect(page.locator("#remedies li")).to_have_count(0)

    viewer.open(second)
    viewer.unlock("a-wrong-key")
    expect(page.get_by_text("The peer refused that key.")).to_be_visible()
    viewer.check_access()
    viewer.unlock(KEY)
    expect(viewer.verdict).to_contain_text("Starting")
    expect(page.get_by_role("progressbar", name=re.compile("loading", re.IGNORECASE))).to_be_visible()
    expect(page.locator("#unlock, #outage").filter(visible=True)).to_have_count(0)
    viewer.check_access()
    rig(second, hold=None)
    expect(viewer.verdict).to_contain_text("Ready")
    expect(page.get_by_role("progressbar")).to_be_hidden()

    second.kill()
    expect(page.get_by_text("This peer is not answering")).to_be_visible()
    viewer.check_access()


def test_missing_blocks_come_with_commands_that_mend_them_and_an_error_with_a_retry(swarm, viewer, tmp_path):
    page = viewer.page
    entry = launch_rigged(swarm, "0:3", *HTTP).wait_ready()
    tail = launch_rigged(swarm, "3:6", "--name", "den").wait_ready()
    viewer.open(entry)
    viewer.set_options(limit=5)
    viewer.ask("first")
    expect(viewer.footnote).to_contain_text("5 tokens")

    assert swarmctl("pause", "--state-dir", tail.state_dir).returncode == 0
    expect(page.get_by_text("No peer serves blocks 3:6").filter(visible=True)).to_have_count(1)
    expect(viewer.row(tail)).to_contain_text("paused")
    expect(page.locator("#peers .leg")).to_have_count(0)
    viewer.ask("second")
    expect(viewer.answer.locator(".error")).to_contain_text("blocks 3:6")
    viewer.look_at("Swarm")
    viewer.check_access()
    with in_a_terminal(remedy(viewer, "Resume den"), tmp_path) as shell:
        assert shell.wait() == 0
    expect(viewer.verdict).to_contain_text("Ready")
    viewer.button("Retry").click()
    expect(viewer.footnote).to_contain_text("5 tokens")
    expect(viewer.questions).to_have_text(["first", "second"])

    tail.kill()
    for purpose in ("Start den", "add a peer"):
        expect(viewer.verdict).to_contain_text("3 blocks missing")
        with in_a_terminal(remedy(viewer, re.compile(purpose, re.IGNORECASE)), tmp_path):
            expect(viewer.verdict).to_contain_text("Ready")
            expect(page.locator("#peers .leg")).to_have_count(0)


def test_an_answer_moves_to_a_warm_spare_and_is_copied_without_the_note(swarm, viewer):
    page, question = viewer.page, "word " * (limits.SPARE_TOKENS // 4)
    entry = launch_rigged(swarm, "0:3", *HTTP, "--name", "attic").wait_ready()
    tail = launch_rigged(swarm, "3:6", "--name", "den").wait_ready()
    viewer.open(entry)
    viewer.set_options(limit=300)
    viewer.ask(question)
    undisturbed = viewer.copy(viewer.button("Copy", viewer.answer))
    metrics = page.request.get(f"{page.url}metrics").text()
    midway = float(re.search(r"^peerd_prompt_tokens_total (.*)", metrics, re.MULTILINE)[1]) + 100

    # The head stops in mid-answer, so that the tail dies at a known point.
    rig(entry, hold=midway)
    viewer.button("Regenerate").click()
    wait_held(entry)
    viewer.look_at("Swarm")
    expect(page.locator("#spareless")).to_contain_text("Blocks 0:6 have no spare")
    spare = launch_rigged(swarm, "3:6", "--listen", "127.0.0.2:0", "--name", "shed").wait_ready()
    names = {
        peer: label_of(peer.id, name) for peer, name in [(entry, "attic"), (tail, "den"), (spare, "shed")]
    }
    expect(page.locator("#coverage li")).to_have_text(["1 only", "2 peers"])
    expect(page.locator("#spareless")).to_have_text(
        f"⚠ Blocks 0:3 have no spare. The swarm stops if {names[entry]} goes."
    )
    expect(viewer.row(spare)).to_contain_text("warm spare")
    expect(viewer.row(tail).locator(".leg")).to_have_text("3:6")
    expect(page.locator("#sessions .bar")).to_have_text([names[entry], names[tail]])
    viewer.row(spare).locator(".name").select_text()
    tail.kill()
    expect(viewer.row(tail)).to_contain_text("gone")
    expect(viewer.row(tail).locator(".leg")).to_have_count(0)
    rig(entry, hold=midway + 50)
    expect(viewer.row(spare).locator(".leg")).to_have_text("3:6")
    assert page.evaluate("getSelection().toString()") == names[spare]
    assert page.evaluate("document.documentElement.scrollWidth <= innerWidth")
    viewer.check_access()

    rig(entry, hold=None)
    viewer.look_at("Chat")
    viewer.wait_for_answer()
    expect(viewer.answer.locator(".reroute")).to_contain_text(f"from {names[tail]} to {names[spare]}")
    expect(page.locator("#peers .leg")).to_have_count(0)
    assert viewer.copy(viewer.button("Copy", viewer.answer)) == undisturbed
    viewer.answer.select_text()
    page.keyboard.press("ControlOrMeta+C")
    selected = viewer.paste()
    assert "Re-routed" not in selected and "tok/s" not in selected


def test_the_figures_agree_and_follow_the_chosen_model(peers, viewer):
    page = viewer.page

    def cache_figures():
        texts = page.locator("#cache, #peers .usage:visible").all_text_contents()
        return [
            [float(n) * UNITS[unit] for n, unit in re.findall(r"([\d.]+) (\w?B)", text)] for text in texts
        ]

    viewer.set_options(limit=100)
    viewer.ask("word " * 50)
    viewer.look_at("Swarm")
    expect(viewer.row(peers.tail).locator(".meter")).to_have_attribute(
        "title", re.compile(" 0 B reserved, [1-9]")
    )
    total, *each = cache_figures()
    assert len(each) == 2 and total[0] > 0
    assert all(abs(sum(parts) / whole - 1) < 0.02 for whole, *parts in zip(total, *each, strict=True))

    assert status_at(peers.entry).usable_context > ENTRY_LIMIT
    expect(page.locator("#context")).to_have_text(f"{ENTRY_LIMIT} tokens")
    expect(viewer.row(peers.tail)).to_contain_text("native · cpu · unquantized")
    expect(page.locator("#slowest")).to_contain_text(re.compile(r"#\w{6}.* limits the speed most"))
    expect(page.locator("#block-count")).to_have_text("6 of 6")
    viewer.choose_model("reciter")
    expect(page.locator("#block-count")).to_have_text("2 of 2")
    expect(viewer.row(peers.tail)).to_have_count(0)


def test_a_chosen_model_that_leaves_is_not_swapped_in_silence(swarm, viewer, tmp_path):
    entry = launch_rigged(swarm, "0:6", *HTTP).wait_ready()
    other = swarm.launch("0:2", "--new-model", model=save_reciter(tmp_path / "reciter")).wait_ready()
    viewer.open(entry)
    viewer.choose_model("reciter")
    other.process.terminate()
    expect(viewer.verdict).to_contain_text("Model gone")
    viewer.ask("who answers?")
    expect(viewer.answer.locator(".error")).to_contain_text("reciter")
    viewer.choose_model("singer")
    expect(viewer.verdict).to_contain_text("Ready")


def test_the_slow_peer_is_named(swarm, viewer):
    entry = launch_rigged(swarm, "0:3", *HTTP).wait_ready()
    slow = launch_rigged(swarm, "3:6", "--name", "den").wait_ready()
    rig(slow, slow=0.05)
    viewer.open(entry)
    viewer.set_options(limit=20)
    viewer.send("go")
    expect(viewer.page.locator("#slowest")).to_contain_text(re.compile(r"^den#\w+, with blocks 3:6, limits"))
    expect(viewer.row(slow)).to_contain_text("slowest")


def test_a_session_is_cancelled_by_the_id_or_the_command_on_the_page(peers, viewer, tmp_path):
    sessions = viewer.page.locator("#sessions li")

    def by_id():
        shown = sessions.locator(".name").inner_text()
        return swarmctl("cancel", shown, "--state-dir", peers.entry.state_dir).returncode

    def by_command():
        with in_a_terminal(viewer.copy(sessions.get_by_role("button")), tmp_path) as shell:
            return shell.wait()

    viewer.set_options(limit=700)
    rig(peers.tail, slow=0.1)
    for cancel in (by_id, by_command):
        viewer.send(cancel.__name__)
        viewer.look_at("Swarm")
        expect(sessions).to_have_count(1)
        assert cancel() == 0
        expect(viewer.answer.locator(".error")).to_contain_text("cancelled")
        expect(sessions).to_have_count(0)
