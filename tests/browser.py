"""Headless Chromium and Firefox for the report's tests. A `Report` is used in the same way in both."""

import json
import os
import shutil
import socket
import subprocess
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path

import pytest

LAPTOP, PHONE = (1280, 720), (390, 800)
TIMEOUT_S = 30
FIREFOX_PREFERENCES = {"marionette.port": 0, "network.dns.disabled": True, "network.proxy.type": 0}
WEBDRIVER_KEYS = {"\n": "\ue007"}


def find_program(*names):
    return next(filter(None, map(shutil.which, names)), None)


@contextmanager
def chromium():
    """Skips where the browser or Playwright is missing. CI must have both."""
    missing = pytest.fail if os.environ.get("CI") else pytest.skip
    try:
        from playwright.sync_api import sync_playwright
    except ImportError:
        missing("Playwright is not installed: pip install playwright")
    path = find_program("chromium", "chromium-browser", "google-chrome")
    if path is None:
        missing("No Chromium is on PATH: apt-get install chromium")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path, args=["--disable-background-networking"])


@contextmanager
def firefox():
    """Yields a function that sends a command by Firefox's Marionette protocol. Playwright needs its own build."""
    path = find_program("firefox-esr", "firefox") or pytest.skip("No Firefox is on PATH: apt-get install firefox-esr")
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as profile:
        lines = (f"user_pref({json.dumps(key)}, {json.dumps(value)});\n" for key, value in FIREFOX_PREFERENCES.items())
        Path(profile, "user.js").write_text("".join(lines))
        words = [path, "--headless", "--marionette", "--no-remote", "--profile", profile]
        with subprocess.Popen(words, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as process:
            try:
                port = Path(profile, "MarionetteActivePort")
                until(lambda: port.exists() and port.read_text(), timeout_s=3 * TIMEOUT_S)
                with socket.create_connection(("127.0.0.1", int(port.read_text())), 3 * TIMEOUT_S) as connection:
                    yield marionette(connection)
            finally:
                process.terminate()


def marionette(connection):
    """Each message is its length, a colon and then JSON."""
    replies = connection.makefile("rb")

    def receive():
        length = b"".join(iter(lambda: replies.read(1) or pytest.fail("Firefox has quit."), b":"))
        return json.loads(replies.read(int(length)))

    def send(command, **parameters):
        message = json.dumps([0, 0, f"WebDriver:{command}", parameters]).encode()
        connection.sendall(b"%d:%s" % (len(message), message))
        _, _, error, reply = receive()
        assert error is None, error
        return reply

    receive()
    send("NewSession")
    return send


def until(condition, timeout_s=TIMEOUT_S):
    deadline = time.monotonic() + timeout_s
    while not condition():
        assert time.monotonic() < deadline, "The browser never got there."
        time.sleep(0.02)


class Report:
    """What a reader does with an open page. A subclass gives `js`, `drag` and `type` for its browser."""

    def drawn(self):
        until(
            lambda: self.js("() => (document.getElementById('viewport') ?? { ariaBusy: 'false' }).ariaBusy") == "false"
        )

    def each(self, selector, function):
        return self.js(f"(selector) => [...document.querySelectorAll(selector)].map({function})", selector)

    def texts(self, selector):
        self.drawn()
        return self.each(selector, "(each) => each.textContent.trim()")

    def text(self, selector):
        return self.texts(selector)[0]

    def words(self, selector):
        return " ".join(self.text(selector).split())

    def rows(self, table):
        return self.each(f"{table} tr:has(td)", "(row) => [...row.cells].map((cell) => cell.textContent.trim())")

    def boxes(self, selector):
        return self.each(selector, "(each) => each.getBoundingClientRect().toJSON()")

    def point(self, selector, across=0.5, down=0.5):
        """A point of the first match, once that is in view."""
        self.js("(selector) => document.querySelector(selector).scrollIntoView({ block: 'nearest' })", selector)
        box = self.boxes(selector)[0]
        return round(box["x"] + across * box["width"]), round(box["y"] + down * box["height"])

    def click(self, selector):
        self.drag(self.point(selector))

    def click_map(self, right=0, down=0):
        """The offsets are in pixels from the middle of the map."""
        x, y = self.point("#viewport")
        self.drag((x + right, y + down))

    def find(self, text):
        self.js("() => { const field = document.getElementById('goto'); field.focus(); field.select(); }")
        self.type(text + "\n")

    def seek(self, step):
        self.each("#slider", f"(slider) => {{ slider.value = {step}; slider.dispatchEvent(new Event('input')); }}")
        self.drawn()

    def painted(self, canvas, colour):
        """How many pixels have exactly this colour, in each row of a canvas."""
        self.drawn()
        count = """([selector, colour]) => {
            const { width, height } = document.querySelector(selector);
            const copy = new OffscreenCanvas(width, height).getContext("2d");
            copy.drawImage(document.querySelector(selector), 0, 0);
            const pixels = new Uint32Array(copy.getImageData(0, 0, width, height).data.buffer);
            const rows = Array(height).fill(0);
            for (let i = 0; i < pixels.length; i++) rows[Math.floor(i / width)] += pixels[i] === colour;
            return rows;
        }"""
        return self.js(count, [canvas, int.from_bytes(bytes.fromhex(colour[1:] + "ff"), "little")])

    def pixels(self, canvas, colour):
        return sum(self.painted(canvas, colour))


class ChromiumReport(Report):
    """It also notes every console message, and every request beyond its own file."""

    def __init__(self, browser, path, size=LAPTOP):
        viewport, phone = dict(zip(("width", "height"), size, strict=True)), size == PHONE
        self.page, self.problems = browser.new_page(viewport=viewport, has_touch=phone, is_mobile=phone), []
        self.page.set_default_timeout(1000 * TIMEOUT_S)
        self.page.on("console", lambda message: self.problems.append(message.text))
        self.page.on("pageerror", lambda error: self.problems.append(error.stack))
        self.page.on("request", lambda request: request.url == path.as_uri() or self.problems.append(request.url))
        self.page.goto(path.as_uri())
        self.drawn()

    def close(self):
        self.page.close()
        assert self.problems == []

    def js(self, function, argument=None):
        return self.page.evaluate(function, argument)

    def drag(self, start, *points):
        self.page.mouse.move(*start)
        self.page.mouse.down()
        for point in points:
            self.page.mouse.move(*point)
        self.page.mouse.up()

    def type(self, text):
        self.page.keyboard.type(text)

    def paste(self):
        self.page.keyboard.press("ControlOrMeta+v")

    def touch(self, *moments):
        """Each moment lists where the fingers are."""
        device = self.page.context.new_cdp_session(self.page)
        for index, fingers in enumerate([*moments, ()]):
            kind = "touchStart" if index == 0 else "touchMove" if fingers else "touchEnd"
            points = [{"id": finger, "x": x, "y": y} for finger, (x, y) in enumerate(fingers)]
            device.send("Input.dispatchTouchEvent", {"type": kind, "touchPoints": points})


class FirefoxReport(Report):
    def __init__(self, send, path):
        self.send = send
        send("Navigate", url=path.as_uri())
        frame = self.js("() => [outerWidth - innerWidth, outerHeight - innerHeight]")
        send("SetWindowRect", width=LAPTOP[0] + frame[0], height=LAPTOP[1] + frame[1])
        self.drawn()

    def close(self):
        self.send("Navigate", url="about:blank")

    def js(self, function, argument=None):
        return self.send("ExecuteScript", script=f"return ({function})(arguments[0])", args=[argument])["value"]

    def drag(self, *points):
        start, *moves = ({"type": "pointerMove", "x": x, "y": y, "duration": 0} for x, y in points)
        self._act("pointer", [start, {"type": "pointerDown", "button": 0}, *moves, {"type": "pointerUp", "button": 0}])

    def type(self, text):
        keys = (WEBDRIVER_KEYS.get(key, key) for key in text)
        self._act("key", [{"type": kind, "value": key} for key in keys for kind in ("keyDown", "keyUp")])

    def paste(self):
        self._act("key", [{"type": kind, "value": key} for kind in ("keyDown", "keyUp") for key in "\ue009v"])

    def _act(self, device, actions):
        self.send("PerformActions", actions=[{"type": device, "id": device, "actions": actions}])
