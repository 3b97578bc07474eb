"""Media URLs. Every name here is loopback, and every port is the test's own."""

import socket
from urllib.parse import quote

import pytest

from despina import InvalidRequest
from despina.multimodal.files import FileReader
from tests.support.media import CAT
from tests.support.web import Web


@pytest.fixture(scope="module")
def web():
    with Web(CAT) as web:
        yield web


@pytest.fixture
def attempts(monkeypatch):
    """Each lookup and each connection that is tried."""
    attempts, connect, look_up = [], socket.socket.connect, socket.getaddrinfo
    monkeypatch.setattr(socket.socket, "connect", lambda self, to: attempts.append(to) or connect(self, to))
    monkeypatch.setattr(socket, "getaddrinfo", lambda *a, **k: attempts.append(a[:2]) or look_up(*a, **k))
    return attempts


def reader(*hosts, seconds=30):
    return FileReader(len(CAT), hosts, seconds)


def test_an_allowed_host_is_fetched_and_followed(web, caplog):
    caplog.set_level("INFO")
    assert reader("127.0.0.1").read(f" {web.url}/file\n".encode()) == CAT
    assert reader("127.0.0.1").read(f"{web.url}/redirect?/file") == CAT
    assert not caplog.records  # a URL may be as private as its picture


@pytest.mark.parametrize(
    ("allowed", "url"),
    [
        ([], "http://127.0.0.1:{}/file"),
        (["localhost"], "http://127.0.0.1:{}/file"),
        (["127.0.0.1"], "http://localhost:{}/file"),
        (["localhost"], "http://sub.localhost:{}/file"),
        (["localhost"], "http://localhost@127.0.0.1:{}/file"),
        (["localhost"], "http://127.0.0.1:{}/file#@localhost"),
        (["127.0.0.1"], "ftp://127.0.0.1:{}/file"),
    ],
)
def test_another_host_is_refused_with_no_connection(web, attempts, allowed, url):
    with pytest.raises(InvalidRequest, match="send the file's content"):
        reader(*allowed).read(url.format(web.server_port))
    assert attempts == []


@pytest.mark.parametrize("target", ["http://localhost:{}/file", "//localhost:{}/file", "ftp://127.0.0.1:{}/"])
def test_a_redirect_gets_the_same_check(web, attempts, target):
    with pytest.raises(InvalidRequest, match=r"redirects to .*not in `allowed_media_domains`"):
        reader("127.0.0.1").read(f"{web.url}/redirect?{quote(target.format(web.server_port))}")
    assert attempts == [("127.0.0.1", web.server_port)]


@pytest.mark.parametrize(
    ("path", "message"),
    [
        ("/missing", "HTTP status 404"),
        ("/redirect", "redirects more than 5 times"),
        ("/cut", "cannot be fetched"),
        ("/gzip", "compressed"),
        ("/huge", "has 1000000000000 bytes, over the limit"),
        ("/endless", "has at least .* over the limit"),
        ("99999/file", "does not exist"),
        ("/\x00", "cannot be fetched"),
    ],
)
def test_a_bad_url_is_refused_with_its_cause(web, path, message):
    with pytest.raises(InvalidRequest, match=message):
        reader("127.0.0.1").read(web.url + path)


@pytest.mark.parametrize("path", ["/slow?600", "/drip", "/drip?body"])
def test_the_time_limit_holds_however_the_server_stalls(web, path):
    with pytest.raises(InvalidRequest, match=r"took over 0\.2 s"):
        reader("127.0.0.1", seconds=0.2).read(web.url + path)


def test_the_time_limit_is_for_all_urls_together(web):
    files = reader("127.0.0.1", seconds=0.4)
    with pytest.raises(InvalidRequest, match="took over"):
        for _ in range(5):
            files.read(f"{web.url}/slow?0.1")
