"""A site with its own login, which embeds a world: python examples/site/server.py [CONFIG]"""

import secrets
import sys
import time
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import parse_qsl

import jwt

import tempoact

PAGE = Path(__file__).with_name("index.html").read_text("utf-8")
SECRET = secrets.token_urlsafe(32)  # a real site keeps its own, or it would begin with no worlds
PASSWORD = secrets.token_urlsafe(9)  # in place of your own accounts
names = {}  # by login cookie


class Site(BaseHTTPRequestHandler):
    @property
    def login(self):
        # SimpleCookie would drop them all if another program on this host had set one to JSON.
        cookies = (
            each.strip().partition("=") for each in self.headers.get("Cookie", "").split(";")
        )
        return next((value for name, _, value in cookies if name == "login"), None)

    def do_GET(self):
        if self.path != "/ticket":
            self.show_page(200)
        elif self.login in names:
            # Short-lived, since a ticket outlasts a logout. The client renews it.
            claims = {"sub": names[self.login], "exp": time.time() + 300, "sessions": 1}
            self.reply(200, jwt.encode(claims, SECRET, "HS256"))
        else:
            self.reply(401, "Log in first.")

    def do_POST(self):
        size = min(1000, abs(int(self.headers.get("Content-Length", 0))))
        form = dict(parse_qsl(self.rfile.read(size).decode(errors="replace")))
        if self.path == "/logout":
            names.pop(self.login, None)
            return self.reply(303, "Goodbye.", headers={"Location": "/"})
        if not secrets.compare_digest(form.get("password", "").encode(), PASSWORD.encode()):
            return self.show_page(403, "The password is wrong.")
        names[login := secrets.token_urlsafe()] = form.get("name", "Guest")[:40]
        cookie = f"login={login}; HttpOnly; SameSite=Lax"
        back = "/" + "".join(self.path.partition("?")[1:])  # a link to watch is in the query
        return self.reply(303, "Welcome.", headers={"Location": back, "Set-Cookie": cookie})

    def show_page(self, status, fault=""):
        page = PAGE.replace("BRIDGE/", runtime.addresses["web"]).replace("FAULT", fault)
        is_logged_in = "true" if self.login in names and not fault else "false"
        self.reply(status, page.replace("LOGGED_IN", is_logged_in), "text/html")

    def reply(self, status, text, kind="text/plain", headers=None):
        self.send_response(status)
        usual = {"Content-Type": f"{kind}; charset=utf-8", "Cache-Control": "no-store"}
        for name, value in (usual | (headers or {})).items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(text.encode())


if __name__ == "__main__":
    site = ThreadingHTTPServer(("127.0.0.1", 0), Site)
    origin = f"http://localhost:{site.server_port}"
    web = {"ticket_secret": SECRET, "origins": [origin]}
    config = sys.argv[1] if sys.argv[1:] else "demo"
    with suppress(KeyboardInterrupt), tempoact.serve(config, web=web) as runtime:
        print(f"Open {origin} and log in with the password {PASSWORD}", flush=True)
        site.serve_forever()
