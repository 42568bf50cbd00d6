"""Real browsers, and a network between them and the bridge that can fail."""

import contextlib
import itertools
import json
import os
import re
import shutil
import signal
import socket
import subprocess
import sys
import threading
from importlib.util import find_spec
from pathlib import Path
from urllib.parse import urlsplit

from manual import blocks_for
from support import PATIENCE_S, require, succeeds, wait_for
from web_fixtures import LEVEL
from websockets.sync.client import connect

HERE = Path(__file__).parent
FLAGS = ["--disable-gpu", "--disable-quic", "--disable-background-networking"]

# Notes the top left pixel of every frame that a page draws.
SPY = """
window.drawn = [];
const draw = CanvasRenderingContext2D.prototype.drawImage;
CanvasRenderingContext2D.prototype.drawImage = function (...parts) {
  draw.apply(this, parts);
  const isFrame = parts[0] instanceof ImageBitmap && parts.length === 3;
  if (isFrame) drawn.push([...this.getImageData(0, 0, 1, 1).data]);
};
"""


def find_browser(package, other_name):
    name = next((each for each in (package, other_name) if succeeds(each, "--version")), None)
    require(name, f"a browser: apt-get install {package}")
    return shutil.which(name)


@contextlib.contextmanager
def chromium():
    executable = find_browser("chromium", "chromium-browser")
    require(find_spec("playwright"), "playwright: pip install playwright")
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=executable, args=FLAGS)


def wait_for_state(page, state):
    page.wait_for_selector(f"body[data-state={state}]", state="attached")


def levels(page, channel):
    """One colour of the frames drawn so far, in the model's steps."""
    return [round(pixel[channel] / LEVEL) for pixel in page.evaluate("drawn")]


def watch(page, frames=12):
    start = page.evaluate("drawn.length")
    wait_for(lambda: page.evaluate("drawn.length") >= start + frames)


def turn(page, key, level):
    """Turn a Dial all the way, and then hold a key that only keeps it playing."""
    page.keyboard.down(key)
    wait_for(lambda: levels(page, 1)[-1:] == [level])
    page.keyboard.down("w")
    page.keyboard.up(key)


def shown_next(page):
    """Where the Dial is turned to in the next frames."""
    watch(page, 4)
    return levels(page, 1)[-1]


@contextlib.contextmanager
def python(*arguments):
    environment = os.environ | {"PYTHONPATH": os.pathsep.join([str(HERE), *filter(None, sys.path)])}
    command = [sys.executable, *map(str, arguments)]
    # A run in the background would pass on that it ignores Ctrl-C.
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    with subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, text=True) as process:
        signal.signal(signal.SIGINT, before)
        try:
            yield process
        finally:
            process.kill()


def download(page, button):
    with page.expect_download() as coming:
        page.click(button)
    return Path(coming.value.path()).read_bytes()


def choose(page, field, data, name="world"):
    page.set_input_files(field, {"name": name, "mimeType": "image/png", "buffer": data})


def change_world(page, act):
    before = page.inner_text("#session")
    act()
    wait_for(lambda: page.inner_text("#session") != before)
    wait_for_state(page, "playing")


def kept(page, count):
    """The ids in the page's list of worlds, once there are so many."""
    wait_for(lambda: page.locator("#worlds li").count() == count)
    return [each.get_attribute("data-id") for each in page.locator("#worlds li").all()]


def overlap(page, one, other):
    def meet(a, b, start, extent):
        return a[start] < b[start] + b[extent] and b[start] < a[start] + a[extent]

    box, boxes = page.locator(one).bounding_box(), page.locator(other).all()
    boxes = [each.bounding_box() for each in boxes]
    return any(meet(box, x, "x", "width") and meet(box, x, "y", "height") for x in boxes)


def is_on_screen(page, selector):
    size, boxes = page.viewport_size, [x.bounding_box() for x in page.locator(selector).all()]
    return bool(boxes) and all(
        0 <= box[start] < box[start] + box[extent] <= size[extent]
        for box in boxes
        for start, extent in [("x", "width"), ("y", "height")]
    )


class Firefox:
    """One tab, driven by WebDriver BiDi, because Playwright drives only its own build."""

    def __init__(self, link):
        self._link, self._ids = link, itertools.count()
        self.call("session.new", capabilities={})
        self.call("script.addPreloadScript", functionDeclaration=f"() => {{{SPY}}}")
        self._tab = self.call("browsingContext.getTree")["contexts"][0]["context"]

    def call(self, method, **params):
        number = next(self._ids)
        self._link.send(json.dumps({"id": number, "method": method, "params": params}))
        while (answer := json.loads(self._link.recv(PATIENCE_S))).get("id") != number:
            pass
        assert answer["type"] == "success", answer
        return answer["result"]

    def goto(self, url):
        self.call("browsingContext.navigate", context=self._tab, url=url, wait="complete")

    def evaluate(self, expression):
        script = {"expression": f"JSON.stringify({expression})", "awaitPromise": False}
        answer = self.call("script.evaluate", target={"context": self._tab}, **script)
        return json.loads(answer["result"]["value"])

    def hold(self, key):
        keys = {"type": "key", "id": "keyboard", "actions": [{"type": "keyDown", "value": key}]}
        self.call("input.performActions", context=self._tab, actions=[keys])


@contextlib.contextmanager
def firefox(folder):
    command = [find_browser("firefox-esr", "firefox"), "--headless", "--no-remote", "about:blank"]
    command += ["--profile", folder, "--remote-debugging-port", "0"]
    with socket.socket() as dead_end:  # the proxy for all but loopback, so that nothing leaves
        dead_end.bind(("127.0.0.1", 0))
        proxy = {"type": 1, "socks": "127.0.0.1", "socks_port": dead_end.getsockname()[1]}
        proxy |= {"socks5_remote_dns": True, "failover_direct": False, "allow_bypass": False}
        prefs = {f"network.proxy.{key}": value for key, value in proxy.items()}
        prefs |= {"network.dns.disabled": True, "network.connectivity-service.enabled": False}
        lines = (f'user_pref("{key}", {json.dumps(value)});\n' for key, value in prefs.items())
        (folder / "user.js").write_text("".join(lines))
        options = {"env": os.environ | {"HOME": str(folder)}, "start_new_session": True}
        with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, **options) as process:
            try:
                found = (re.search(r"listening on (ws://\S+)", line) for line in process.stderr)
                with connect(next(filter(None, found))[1] + "/session", max_size=None) as link:
                    yield Firefox(link)
            finally:
                os.killpg(process.pid, signal.SIGKILL)


def nginx(stack, folder, runtime, *changes):
    """The manual's config, once for each change to it. Returns their addresses."""
    require(succeeds("nginx", "-v"), "nginx: apt-get install nginx")
    require(succeeds("openssl", "version"), "openssl: apt-get install openssl")
    request = "req -x509 -nodes -newkey ec -pkeyopt ec_paramgen_curve:P-256 -subj /CN=localhost"
    assert succeeds("openssl", *request.split(), "-keyout", folder / "key", "-out", folder / "crt")
    [config] = blocks_for(__file__, "nginx")
    shared, server = re.fullmatch(r"(?s)(.*?)(server \{.*)", config).groups()
    server = re.sub(r"/etc/ssl/\S+\.(key|crt)", rf"{folder}/\1", server)
    server = server.replace("127.0.0.1:8000", urlsplit(runtime.addresses["web"]).netloc)
    ports = [stack.enter_context(_reserved_port()) for _ in changes]
    for port, change in zip(ports, changes, strict=True):
        shared += server.replace("listen 443", f"listen 127.0.0.1:{port}").replace(*change)
    for kind in ("client_body", "proxy", "fastcgi", "uwsgi", "scgi"):
        shared += f"{kind}_temp_path {folder};"
    settings = f"daemon off; master_process off; pid {folder}/pid; events {{}}"
    (folder / "nginx.conf").write_text(f"{settings} http {{ access_log off; {shared} }}")
    command = ["nginx", "-e", "stderr", "-c", folder / "nginx.conf"]
    stack.callback(stack.enter_context(subprocess.Popen(command)).kill)
    wait_for(lambda: _is_listening(ports[-1]))
    return [f"https://localhost:{port}/" for port in ports]


@contextlib.contextmanager
def _reserved_port():
    """The system gives it to nobody else, but a server that asks for it can listen there."""
    with socket.socket() as holder:
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        holder.bind(("127.0.0.1", 0))
        yield holder.getsockname()[1]


def _is_listening(port):
    with socket.socket() as caller:
        return caller.connect_ex(("127.0.0.1", port)) == 0


class Network:
    """Forwards TCP on loopback. While it is silent it holds all back, and tells neither end."""

    def __init__(self, runtime):
        self.fault = None
        self._is_passing = threading.Event()
        self._is_passing.set()
        self._target = ("127.0.0.1", urlsplit(runtime.addresses["web"]).port)
        self._listener = socket.create_server(("127.0.0.1", 0))
        self._sockets = []
        self.addresses = {"web": f"http://127.0.0.1:{self._listener.getsockname()[1]}/"}
        threading.Thread(target=self._accept, daemon=True).start()

    def cut(self):
        self.fault = "cut"
        _hang_up(*self._sockets)

    def silence(self):
        self._is_passing.clear()

    def mend(self):
        self.fault = None
        self._is_passing.set()

    def close(self):
        _hang_up(self._listener, *self._sockets)
        self.mend()

    def _accept(self):
        with contextlib.suppress(OSError):
            while True:
                near = self._listener.accept()[0]
                if self.fault == "cut":
                    _hang_up(near)
                    continue
                ends = near, socket.create_connection(self._target)
                self._sockets += ends
                for pair in (ends, ends[::-1]):
                    threading.Thread(target=self._forward, args=pair, daemon=True).start()

    def _forward(self, source, sink):
        with contextlib.suppress(OSError):
            while data := source.recv(65536):
                self._is_passing.wait()
                sink.sendall(data)
        self._is_passing.wait()
        _hang_up(source, sink)


def _hang_up(*sockets):
    for each in sockets:
        with contextlib.suppress(OSError), each:
            each.shutdown(socket.SHUT_RDWR)
