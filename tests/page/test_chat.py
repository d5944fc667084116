"""The page's chat, in real browsers, on real peers."""

import re

import pytest
from playwright.sync_api import expect

from tests.page.viewer import CODE, ENTRY_LIMIT, MARKUP, RECITAL, THOUGHT
from tests.product.harness import is_idle, read_until, rig, started, wait_held, wait_until

LONG = "word " * 46  # four of these outgrow the entry's limit


def test_a_reload_keeps_the_chat_the_draft_and_the_options(peers, viewer):
    viewer.set_options(limit=12, temperature=0.5)
    viewer.choose_model("reciter")
    viewer.ask("first")
    viewer.box.fill("a draft\nof two lines")
    viewer.reload()
    expect(viewer.questions).to_have_text(["first"])
    expect(viewer.answer.locator("h4")).to_have_text("Plan")
    expect(viewer.footnote).to_contain_text("tok/s")
    expect(viewer.box).to_have_value("a draft\nof two lines")
    viewer.button("Send").click()
    expect(viewer.questions).to_have_count(2)
    request = viewer.requests[-1]
    assert request["model"].endswith("reciter")
    assert (request["temperature"], request["max_completion_tokens"]) == (0.5, 12)
    assert viewer.seen_by_model[:2] == [("user", "first"), ("assistant", RECITAL)]


def test_the_newest_text_and_stop_stay_in_view_unless_the_reader_scrolls_up(peers, viewer):
    page, log = viewer.page, viewer.page.locator("#log")
    viewer.set_options(limit=700)
    rig(peers.tail, hold=650)
    viewer.send("line\n" * 20 + "go on")
    wait_held(peers.tail)
    wait_until(lambda: log.evaluate("node => node.scrollHeight > 1.5 * node.clientHeight"))
    expect(viewer.footnote).to_be_in_viewport(ratio=0.9)
    expect(viewer.button("Stop")).to_be_in_viewport(ratio=1)
    assert page.evaluate("document.documentElement.scrollWidth <= innerWidth")
    assert page.evaluate("document.documentElement.scrollHeight <= innerHeight")

    log.evaluate("node => new Promise(done => { node.onscroll = done; node.scrollTop = 0 })")
    rig(peers.tail, hold=None)
    viewer.wait_for_answer()
    expect(viewer.questions.first).to_be_in_viewport()
    assert log.evaluate("node => node.scrollTop") == 0


def test_a_double_click_sends_once_and_a_message_stopped_early_still_reaches_the_model(peers, viewer):
    viewer.set_options(limit=5)
    rig(peers.tail, hold=1)
    viewer.box.fill("first")
    viewer.double_click("Send", becoming="Stop")
    wait_held(peers.tail)
    viewer.box.fill("second")
    viewer.double_click("Stop", becoming="Send")
    expect(viewer.footnote).to_have_text("Stopped")
    expect(viewer.box).to_have_value("second")
    assert len(viewer.requests) == 1
    rig(peers.tail, hold=None)
    viewer.ask("second")
    expect(viewer.questions).to_have_text(["first", "second"])
    assert viewer.seen_by_model == [("user", "first\n\nsecond")]


def test_markdown_is_drawn_with_copy_buttons_and_never_becomes_markup_or_a_request(peers, viewer):
    page, content = viewer.page, viewer.answer.locator(".content")
    viewer.choose_model("reciter")
    viewer.ask(MARKUP)
    expect(content.locator("ol li")).to_have_text(["bold step", "inline step"])
    expect(content.locator("li strong")).to_have_text("bold")
    expect(content.locator("td")).to_have_text(["one", "1"])
    spelt_out = f"{MARKUP} cat (http://127.0.0.9:9/cat.png) [site](javascript:alert(1))"
    expect(content.locator("> p")).to_have_text(spelt_out)
    expect(viewer.questions).to_have_text([MARKUP])
    expect(page.locator("#log :is(img, b, a)")).to_have_count(0)
    fetched = page.evaluate("performance.getEntriesByType('resource').map(entry => entry.name)")
    assert fetched and all(address.startswith(page.url) for address in fetched)

    expect(page.get_by_text(THOUGHT)).to_be_hidden()
    viewer.answer.get_by_text("Reasoning").click()
    expect(page.get_by_text(THOUGHT)).to_be_visible()
    assert viewer.copy(viewer.button("Copy code")) == CODE
    page.evaluate("() => { delete Navigator.prototype.clipboard }")  # as over plain HTTP
    assert viewer.copy(viewer.button("Copy", viewer.answer)) == RECITAL


def test_a_request_says_that_it_waits_and_then_how_far_it_has_read(peers, viewer):
    viewer.set_options(limit=5)
    rig(peers.tail, hold=1)
    room = ("--max-new-tokens", ENTRY_LIMIT - 20, "--json", "--state-dir", peers.entry.state_dir)
    with started("swarmctl", "generate", "hi", *room) as rival:
        read_until(rival, "route")
        viewer.send(f"{viewer.page.viewport_size} {viewer.page.context.browser.version} {LONG * 2}".strip())
        expect(viewer.footnote).to_contain_text("Waiting: queued until the peers have cache")
    rig(peers.tail, hold=400)
    expect(viewer.footnote).to_have_text(re.compile(r"Read \d+ of \d+ tokens…"))
    rig(peers.tail, hold=None)
    expect(viewer.footnote).to_contain_text("5 tokens")


def test_a_full_context_is_mended_from_the_page(peers, viewer):
    viewer.set_options(limit=5)
    viewer.ask(LONG * 4)
    expect(viewer.answer).to_contain_text("This message does not fit")
    expect(viewer.answer).not_to_contain_text("--max-length")
    viewer.button("Edit").click()
    viewer.page.get_by_label("Edited message").fill(f"0 {LONG}")
    viewer.button("Save and send").click()
    expect(viewer.footnote).to_contain_text("5 tokens")
    for number in (1, 2, 3):
        viewer.ask(f"{number} {LONG}")
    expect(viewer.answer).to_contain_text("outgrown the longest session")

    viewer.button("Leave out the older half").click()
    expect(viewer.footnote).to_contain_text("5 tokens")
    assert [text[0] for role, text in viewer.seen_by_model if role == "user"] == ["2", "3"]
    expect(viewer.questions).to_have_count(4)
    viewer.button("Include them").click()
    viewer.button("Regenerate").last.click()
    viewer.button("Ask in a new chat").click()
    expect(viewer.footnote).to_contain_text("5 tokens")
    assert viewer.seen_by_model == [("user", f"3 {LONG}")]


def test_one_huge_paste_is_blamed_alone_and_blocks_no_later_message(peers, viewer):
    viewer.set_options(limit=5)
    viewer.ask("one")
    viewer.ask(LONG * 4)
    expect(viewer.answer).to_contain_text("This message does not fit")
    viewer.ask("two")
    expect(viewer.footnote).to_contain_text("5 tokens")
    assert [text for role, text in viewer.seen_by_model if role == "user"] == ["one", "two"]


def test_conversations_are_edited_regenerated_deleted_and_brought_back(peers, viewer):
    chooser = viewer.page.get_by_label("Conversation")
    viewer.choose_model("reciter")
    for text in ("one", "two", "three"):
        viewer.ask(text)
    viewer.button("Delete").nth(1).click()
    expect(viewer.questions).to_have_text(["one", "three"])
    viewer.button("Regenerate").last.click()
    wait_until(lambda: len(viewer.requests) == 4)
    assert viewer.seen_by_model == [("user", "one"), ("assistant", RECITAL), ("user", "three")]
    viewer.button("Edit").first.click()
    viewer.page.keyboard.type(" more")
    viewer.button("New chat").click()
    chooser.select_option(label="one")
    viewer.button("Save and send").click()
    expect(viewer.questions).to_have_text(["one more"])
    viewer.button("Undo").click()
    expect(viewer.questions).to_have_text(["one", "three"])

    viewer.button("New chat").click()
    viewer.ask("other")
    assert viewer.seen_by_model == [("user", "other")]
    viewer.button("Delete chat").click()
    viewer.button("Undo").click()
    expect(chooser.locator("option")).to_have_text(["other", "one"])
    viewer.button("Delete chat").click()
    chooser.select_option(label="one")
    viewer.reload()
    expect(chooser.locator("option")).to_have_text(["one"])
    expect(viewer.questions).to_have_text(["one", "three"])


def test_two_tabs_lose_none_of_each_others_messages(peers, viewer):
    viewer.set_options(limit=5)
    viewer.ask("one")
    viewer.button("Regenerate").click()
    expect(viewer.button("Undo")).to_be_visible()
    viewer.wait_for_answer()
    other = viewer.another_tab(peers.entry)
    other.ask("two")
    viewer.page.bring_to_front()
    expect(viewer.questions).to_have_text(["one", "two"])
    expect(viewer.button("Undo")).to_be_hidden()

    rig(peers.tail, hold=1)
    viewer.send("mine")
    other.page.bring_to_front()
    expect(other.questions).to_have_count(3)
    other.send("theirs")
    expect(other.page.locator("#conversations option")).to_have_count(2)
    rig(peers.tail, hold=None)
    other.wait_for_answer()
    viewer.page.bring_to_front()
    viewer.wait_for_answer()
    expect(viewer.page.get_by_text("Another tab changed this chat")).to_be_visible()
    viewer.reload()
    expect(viewer.questions).to_have_text(["one", "two", "mine"])
    expect(viewer.footnote).to_contain_text("5 tokens")


def test_deleting_an_older_turn_lets_the_answer_go_on(peers, viewer):
    viewer.set_options(limit=5)
    viewer.ask("one")
    rig(peers.tail, hold=1)
    viewer.send("two")
    viewer.button("Delete").first.click()
    rig(peers.tail, hold=None)
    expect(viewer.questions).to_have_text(["two"])
    expect(viewer.footnote).to_contain_text("5 tokens")


def test_a_damaged_stored_chat_and_a_limit_spent_on_nothing_mislead_nobody(peers, viewer):
    viewer.page.evaluate("""localStorage["peerd.1.conversation.x"] = '{"id": "x", "turns": [{}]}'""")
    viewer.reload()
    viewer.choose_model("reciter")
    viewer.set_options(limit=1)
    viewer.ask("one")
    expect(viewer.footnote).to_contain_text("Cut off at your token limit")


def test_a_reload_in_mid_answer_keeps_what_came_and_frees_the_swarm(peers, viewer):
    viewer.set_options(limit=200)
    rig(peers.tail, hold=100)
    viewer.send("first")
    expect(viewer.footnote).to_contain_text("tok/s")
    viewer.reload()
    rig(peers.tail, hold=None)
    expect(viewer.answer.locator(".content")).not_to_be_empty()
    wait_until(lambda: is_idle(peers.entry))
    expect(viewer.footnote).to_contain_text("Stopped")
    viewer.button("Regenerate").click()
    expect(viewer.footnote).to_contain_text("200 tokens")


def test_full_storage_is_told_and_the_chat_goes_on(peers, viewer):
    viewer.page.evaluate(
        """() => {
            for (let size = 2 ** 22; size >= 1; size /= 2) {
                try { localStorage.setItem(`filler ${size}`, "x".repeat(size)) } catch {}
            }
        }"""
    )
    viewer.set_options(limit=5)
    viewer.ask("first")
    expect(viewer.footnote).to_contain_text("5 tokens")
    expect(viewer.page.get_by_text("storage is full")).to_be_visible()


def test_the_keyboard_alone_is_enough(peers, viewer):
    page, keys = viewer.page, viewer.page.keyboard

    def reach(target, key="Tab"):
        for _ in range(40):
            if target.evaluate("node => node === document.activeElement"):
                return expect(target).to_be_in_viewport()
            keys.press(key)
        pytest.fail(f"{key} never reaches {target}")

    def press(name, key="Shift+Tab"):
        reach(viewer.button(name).last, key)
        keys.press("Enter")

    reach(page.get_by_label("Model"))
    keys.press("ArrowDown")
    press("Skip to the message box")
    keys.type("first\n")
    expect(viewer.answer.locator("td")).to_have_count(2)
    press("Copy code")
    reach(viewer.box)
    keys.press("ControlOrMeta+V")
    expect(viewer.box).to_have_value(CODE)
    press("Edit")
    keys.type(" again\n")
    expect(viewer.questions).to_have_text(["first again"])
    viewer.wait_for_answer()
    press("Delete")
    expect(viewer.questions).to_have_count(0)
    keys.press("Enter")  # Undo has the focus
    expect(viewer.questions).to_have_count(1)

    reach(page.get_by_label("Model"), "Shift+Tab")
    keys.press("ArrowUp")
    press("New chat", "Tab")
    rig(peers.tail, hold=1)
    keys.press("Enter")
    wait_held(peers.tail)
    keys.press("Escape")
    expect(viewer.footnote).to_have_text("Stopped")
    if viewer.button("Swarm").is_visible():
        press("Swarm")
    reach(page.get_by_role("region", name="Swarm"), "Tab" if viewer.button("Swarm").count() else "Shift+Tab")


def test_nothing_serious_hinders_access_in_light_or_dark(peers, viewer):
    viewer.choose_model("reciter")
    viewer.ask("first")
    expect(viewer.answer.locator("td")).to_have_count(2)
    viewer.choose_model("singer")
    viewer.ask(LONG * 4)
    viewer.button("New chat").click()
    rig(peers.tail, hold=1)
    viewer.send("under way")
    expect(viewer.page.locator("#sessions .bar")).to_have_count(2)
    viewer.check_access()
    viewer.page.get_by_label("Conversation").select_option(label="first")
    viewer.button("Edit").last.click()
    viewer.check_access()
    viewer.look_at("Swarm")
    viewer.check_access()
