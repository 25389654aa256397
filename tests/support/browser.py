"""A headless Chromium that tests can type into and click, through its DevTools pipe. It opens no socket."""

import base64
import gzip
import itertools
import json
import os
import shutil
import subprocess
from contextlib import contextmanager

_QUIET = "disable-gpu disable-quic no-first-run disable-background-networking disable-component-update disable-sync"
_UNTIL = """new Promise((done, fail) => {{
  const look = (tries) => ({condition}) ? done() : tries ? setTimeout(look, 20, tries - 1) : fail(Error({quoted}));
  look(3000);
}})"""


def find_chromium():
    return shutil.which("chromium") or shutil.which("chromium-browser")


def unpacked(sample):
    """The groups of one of the report's samples of responses."""
    return json.loads(gzip.decompress(base64.b64decode(sample["groups"])))


@contextmanager
def open_browser(profile):
    flags = [f"--{flag}" for flag in _QUIET.split()] + ["--no-sandbox"] * (os.geteuid() == 0)
    flags += ["--headless", "--host-resolver-rules=MAP * ~NOTFOUND", f"--user-data-dir={profile}"]
    # Chromium reads commands from descriptor 3, and answers on 4.
    command = ["sh", "-c", 'exec "$@" 3<&0 4>&1 </dev/null >&2', "sh", find_chromium(), "--remote-debugging-pipe"]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
    with subprocess.Popen([*command, *flags], **pipes) as process:
        try:
            yield Browser(process)
        finally:
            process.terminate()


class Browser:
    def __init__(self, process):
        self._process, self._ids, self._unread, self._session = process, itertools.count(1), b"", {}
        self.console = []
        """The errors and messages of the open page."""
        target = self.call("Target.createTarget", url="about:blank")
        self._session = self.call("Target.attachToTarget", flatten=True, **target)
        for domain in ("Page", "Runtime", "Log"):
            self.call(f"{domain}.enable")

    def open(self, page):
        """Load a report, and wait until it is drawn."""
        self.console.clear()
        self.call("Page.navigate", url=page.as_uri())
        self._receive(lambda message: message.get("method") == "Page.loadEventFired")
        self.until("!document.querySelector('[role=status]')?.textContent.startsWith('Unpacking')")

    def evaluate(self, script):
        reply = self.call("Runtime.evaluate", expression=script, awaitPromise=True, returnByValue=True)
        assert "exceptionDetails" not in reply, (reply["result"], self.console)
        return reply["result"].get("value")

    def until(self, condition):
        self.evaluate(_UNTIL.format(condition=condition, quoted=json.dumps(condition)))

    def texts(self, selector):
        return self.evaluate(f"[...document.querySelectorAll({json.dumps(selector)})].map((node) => node.textContent)")

    def click(self, selector):
        self.evaluate(f"document.querySelector({json.dumps(selector)}).click()")

    def type(self, selector, text):
        self.evaluate(f"{{ const box = document.querySelector({json.dumps(selector)}); box.focus(); box.select(); }}")
        self.call("Input.insertText", text=text)

    def choose(self, label, value):
        menu = f"document.querySelector('select[aria-label={label}]')"
        self.evaluate(f"{menu}.value = {json.dumps(value)}; {menu}.dispatchEvent(new Event('change'))")

    def call(self, method, **parameters):
        id_ = next(self._ids)
        message = {"id": id_, "method": method, "params": parameters, **self._session}
        self._process.stdin.write(json.dumps(message).encode() + b"\0")
        self._process.stdin.flush()
        reply = self._receive(lambda message: message.get("id") == id_)
        assert "error" not in reply, reply
        return reply["result"]

    def _receive(self, is_wanted):
        while True:
            while b"\0" not in self._unread:
                more = self._process.stdout.read1(2**20)
                assert more, "Chromium has ended"
                self._unread += more
            text, _, self._unread = self._unread.partition(b"\0")
            message = json.loads(text)
            if message.get("method") in ("Log.entryAdded", "Runtime.exceptionThrown", "Runtime.consoleAPICalled"):
                self.console.append(json.dumps(message["params"]))
            if is_wanted(message):
                return message
