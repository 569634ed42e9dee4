"""Drives a headless Chromium over its debugging pipe, which needs no port and no driver."""

import base64
import itertools
import json
import os
import select
import shutil
import signal
from contextlib import suppress

from tests.harness import PATIENCE_S, wait_until

FLAGS = [
    "--headless",
    "--no-sandbox",  # which root can't have
    "--remote-debugging-pipe",
    "--disable-gpu",
    "--disable-dev-shm-usage",
    "--disable-background-networking",
    "--disable-component-update",
    "--no-first-run",
    "--no-proxy-server",
    "--hide-scrollbars",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
]


def find_chromium():
    return shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")


class Browser:
    def __init__(self, profile):
        its_input, self._input = os.pipe()
        self._output, its_output = os.pipe()
        # By way of two high numbers, since a pipe may have got 3 or 4 itself.
        moves = [(its_input, 200), (its_output, 201), (200, 3), (201, 4)]
        actions = [(os.POSIX_SPAWN_DUP2, *move) for move in moves]
        actions += [(os.POSIX_SPAWN_OPEN, fd, os.devnull, os.O_WRONLY, 0) for fd in (1, 2)]
        command = [find_chromium(), *FLAGS, f"--user-data-dir={profile}"]
        self._pid = os.posix_spawn(command[0], command, os.environ, file_actions=actions, setsid=True)
        os.close(its_input)
        os.close(its_output)
        self._ids = itertools.count(1)
        self._unread = b""
        self._session = {}
        self.events = []
        target = self.call("Target.createTarget", url="about:blank")
        self._session = self.call("Target.attachToTarget", flatten=True, **target)
        for domain in ("Page", "Runtime", "Log", "Network"):
            self.call(f"{domain}.enable")
        self.call("Emulation.setFocusEmulationEnabled", enabled=True)

    def close(self):
        with suppress(ProcessLookupError):
            os.killpg(self._pid, signal.SIGKILL)
        os.waitpid(self._pid, 0)
        os.close(self._input)
        os.close(self._output)

    def call(self, method, **params):
        number = next(self._ids)
        os.write(self._input, json.dumps({"id": number, "method": method, "params": params, **self._session}).encode())
        os.write(self._input, b"\0")
        while (message := self._receive()).get("id") != number:
            self.events.append(message)
        assert "error" not in message, message
        return message["result"]

    def _receive(self):
        while b"\0" not in self._unread:
            assert select.select([self._output], [], [], PATIENCE_S)[0], "Chromium does not answer"
            more = os.read(self._output, 1 << 20)
            assert more, "Chromium has ended"
            self._unread += more
        message, _, self._unread = self._unread.partition(b"\0")
        return json.loads(message)

    def _told(self, method):
        return [event["params"] for event in self.events if event.get("method") == method]

    def resize(self, width):
        self.call("Emulation.setDeviceMetricsOverride", width=width, height=900, deviceScaleFactor=1, mobile=False)

    def open(self, url, scheme="light", width=1200):
        self.resize(width)
        self.call("Emulation.setEmulatedMedia", features=[{"name": "prefers-color-scheme", "value": scheme}])
        self.events = []
        assert "errorText" not in self.call("Page.navigate", url=url)
        while not self._told("Page.loadEventFired"):
            self.events.append(self._receive())

    def value(self, expression):
        answer = self.call("Runtime.evaluate", expression=expression, returnByValue=True)
        assert "exceptionDetails" not in answer, answer
        return answer["result"].get("value")

    def texts(self, selector):
        """Of the elements that are shown."""
        shown = f"[...document.querySelectorAll({json.dumps(selector)})].filter(e => e.checkVisibility())"
        return self.value(f"{shown}.map(e => e.innerText ?? e.textContent)")

    def await_text(self, selector, text):
        wait_until(lambda: any(text in shown for shown in self.texts(selector)), f"{text!r} in {selector}", 0.2)

    def click(self, selector):
        self.value(f"document.querySelector({json.dumps(selector)}).click()")

    def type(self, selector, text):
        self.value(f"(field => {{ field.focus(); field.select() }})(document.querySelector({json.dumps(selector)}))")
        self.call("Input.insertText", text=text)

    def errors(self):
        logged = [told["entry"]["text"] for told in self._told("Log.entryAdded") if told["entry"]["level"] == "error"]
        return logged + self._told("Runtime.exceptionThrown")

    def requests(self):
        urls = {told["request"]["url"] for told in self._told("Network.requestWillBeSent")}
        return {url for url in urls if not url.startswith("data:")}

    def screenshot(self, path, scale=1, height=None):
        size = self.call("Page.getLayoutMetrics")["cssContentSize"]
        clip = size | {"scale": scale, "height": height or size["height"]}
        path.write_bytes(
            base64.b64decode(self.call("Page.captureScreenshot", clip=clip, captureBeyondViewport=True)["data"])
        )
