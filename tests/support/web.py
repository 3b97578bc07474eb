"""A web server on loopback that gives a picture in good and bad ways."""

import contextlib
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote


class _Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def reply(self, status, body=b"", **headers):
        self.send_response(status)
        for name, value in headers.items():
            self.send_header(name.replace("_", "-"), value)
        self.end_headers()
        self.wfile.write(body)

    def do_GET(self):
        route, _, argument = self.path[1:].partition("?")
        file, closed = self.server.file, self.server.closed
        with contextlib.suppress(OSError):
            match route:
                case "file":
                    self.reply(200, file, content_length=len(file))
                case "slow":
                    closed.wait(float(argument))
                    self.reply(200, file)
                case "redirect":
                    self.reply(302, location=unquote(argument) or "/redirect")
                case "cut":
                    self.reply(200, file[:50], content_length=len(file))
                case "gzip":
                    self.reply(200, file, content_encoding="gzip")
                case "huge":
                    self.reply(200, content_length=10**12)
                    closed.wait()
                case "endless":
                    self.reply(200)
                    while not closed.is_set():
                        self.wfile.write(bytes(4096))
                case "drip":  # in the header or in the body
                    self.wfile.write(b"HTTP/1.0 200 OK\r\n" + (b"\r\n" if argument else b"X: "))
                    while not closed.wait(0.02):
                        self.wfile.write(b"x")
                case _:
                    self.reply(404)


class Web(ThreadingHTTPServer):
    def __init__(self, file):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.file, self.closed, self.num_connections = file, threading.Event(), 0
        self.url = f"http://127.0.0.1:{self.server_port}"
        threading.Thread(target=self.serve_forever, args=(0.02,), daemon=True).start()

    def verify_request(self, *_):
        self.num_connections += 1
        return True

    def __exit__(self, *_):
        self.closed.set()
        self.shutdown()
        self.server_close()
