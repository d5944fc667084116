"""What a person does with the page."""

from axe_playwright_python.sync_playwright import Axe
from playwright.sync_api import expect

from tests.models import END_TOKEN
from tests.product.harness import wait_until
from tests.scripted import save_scripted_model

HTTP = ("--http", "127.0.0.1:0")
ENTRY_LIMIT = 900
MARKUP = "<img src=x onerror=alert(1)><b>hi</b>"
CODE = 'if a < b:\n    print("<b>")'
THOUGHT = "They want a list."
_PIECES = [
    "## Plan\n\n",
    "1. **bold** step\n",
    "2. `inline` step\n\n",
    f"```python\n{CODE[:9]}",
    f"{CODE[9:]}\n```\n\n",
    "| key | value |\n|---|--:|\n| one | 1 |\n\n",
    f"{MARKUP} ![cat](http://127.0.0.9:9/cat.png) [site](javascript:alert(1))",
]
RECITAL = "".join(_PIECES)

_RECORD_REQUESTS = """() => {
    const real = fetch;
    window.sent = [];
    window.fetch = (path, options) => {
        if (path.includes("chat")) sent.push(JSON.parse(options.body));
        return real(path, options);
    };
}"""


def save_reciter(folder):
    """It thinks, and then answers `RECITAL`."""
    return save_scripted_model(folder, [["<answer>", "<think>", THOUGHT, "</think>", *_PIECES, END_TOKEN]])


def save_singer(folder):
    """It never ends an answer."""
    return save_scripted_model(folder, [["<answer>", "Tra", " la", " lee\n", "Tra"]], blocks=6)


class Viewer:
    def __init__(self, page, faults):
        self.page = page
        self.box = page.get_by_label("Message", exact=True)
        self.verdict = page.get_by_role("status")
        self.questions = page.locator(".question")
        self.answer = page.locator(".answer").last
        self.footnote = self.answer.locator(".footnote")
        self.faults = faults
        page.on("pageerror", lambda error: self.faults.append(error.message))
        page.on("console", lambda line: "Content Security" in line.text and self.faults.append(line.text))

    def open(self, peer):
        self.page.goto(wait_until(lambda: peer.url))
        self.page.evaluate(_RECORD_REQUESTS)

    def another_tab(self, peer):
        other = Viewer(self.page.context.new_page(), self.faults)
        other.open(peer)
        expect(other.verdict).to_contain_text("Ready")
        return other

    def reload(self):
        self.page.reload()
        self.page.evaluate(_RECORD_REQUESTS)
        expect(self.verdict).to_contain_text("Ready")

    def button(self, name, within=None):
        return (within or self.page).get_by_role("button", name=name, exact=True)

    def double_click(self, name, becoming):
        """The second click is made by hand, since a driven Firefox counts none."""
        self.button(name).click()
        self.button(becoming).dispatch_event("click", {"detail": 2})

    def look_at(self, view):
        """A phone shows one view at a time."""
        if self.page.viewport_size["width"] < 900:
            self.button(view).click()

    def unlock(self, key):
        self.page.get_by_label("API key").fill(key)
        self.page.keyboard.press("Enter")

    def set_options(self, limit, temperature=0):
        self.page.locator("#composer details").evaluate("node => node.open = true")
        self.page.get_by_label("Temperature").fill(str(temperature))
        self.page.get_by_label("Token limit").fill(str(limit))

    def choose_model(self, name):
        self.page.get_by_label("Model").select_option(label=name)

    def send(self, text):
        self.look_at("Chat")
        self.box.fill(text)
        self.box.press("Enter")
        expect(self.questions.last).to_have_text(text)

    def wait_for_answer(self):
        expect(self.answer).to_have_attribute("aria-busy", "false")

    def ask(self, text):
        self.send(text)
        self.wait_for_answer()

    @property
    def requests(self):
        return self.page.evaluate("sent")

    @property
    def seen_by_model(self):
        return [(message["role"], message["content"]) for message in self.requests[-1]["messages"]]

    def paste(self):
        self.look_at("Chat")
        self.box.fill("")
        self.box.press("ControlOrMeta+V")
        expect(self.box).not_to_have_value("")
        return self.box.input_value()

    def copy(self, button):
        """Presses it, and gives what is then pasted."""
        button.click()
        expect(self.page.locator('[data-outcome="✓ copied"]').first).to_be_attached()
        return self.paste()

    def row(self, peer):
        return self.page.locator("#peers li", has_text=peer.id[-6:])

    def check_access(self):
        for scheme in ("light", "dark"):  # not by emulation, which Firefox lacks
            self.page.evaluate("scheme => document.documentElement.style.colorScheme = scheme", scheme)
            results = Axe().run(self.page)
            impacts = {violation["impact"] for violation in results.response["violations"]}
            assert not impacts & {"serious", "critical"}, f"{scheme}: {results.generate_report()}"
