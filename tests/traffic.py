"""Clients for a running server: a crowd that keeps posting, and a bare connection."""

import http.client
import json
import socket
import threading
import time
from dataclasses import dataclass
from urllib.parse import urlsplit

from tests.servers import wait_until


@dataclass(frozen=True)
class Outcome:
    """`status` is None if the connection was lost."""

    image: int
    status: int | None
    body: bytes
    seconds: float

    def json(self):
        return json.loads(self.body)


class Crowd:
    """Clients that each post the images in turn on a connection of their own, until the block ends."""

    def __init__(self, url, images, clients, model="demo", query=""):
        self.outcomes = []
        self._address, self._images = urlsplit(url).netloc, images
        self._path = f"/v1/models/{model}/detect?{query}"
        self._stop = threading.Event()
        self._threads = [threading.Thread(target=self._post, args=[number]) for number in range(clients)]

    def __enter__(self):
        for thread in self._threads:
            thread.start()
        return self

    def __exit__(self, *_):
        self._stop.set()
        for thread in self._threads:
            thread.join()

    def wait_for_more(self, count, status=200):
        """Waits until this many further requests have had this status."""
        first = len(self.outcomes)
        wait_until(lambda: sum(outcome.status == status for outcome in self.outcomes[first:]) >= count, 180, 0.05)

    def _post(self, turn):
        connection = http.client.HTTPConnection(self._address, timeout=120)
        while not self._stop.is_set():
            image, sent = turn % len(self._images), time.monotonic()
            try:
                connection.request("POST", self._path, self._images[image])
                reply = connection.getresponse()
                status, body = reply.status, reply.read()
            except (OSError, http.client.HTTPException) as error:
                status, body = None, repr(error).encode()
                connection.close()
            self.outcomes.append(Outcome(image, status, body, time.monotonic() - sent))
            turn += 1
            if status in (None, 503):
                time.sleep(0.05)
        connection.close()


def begin_request(url, body=b"", length=None, path="/v1/models/demo/detect", method="POST", headers=()):
    """A socket on which a request has been sent. With a `length` longer than the body, the request is unfinished."""
    parts = urlsplit(url)
    connection = socket.create_connection((parts.hostname, parts.port), timeout=120)
    lines = [f"{method} {path} HTTP/1.1", "Host: test", f"Content-Length: {length or len(body)}", *headers]
    connection.sendall("\r\n".join(lines).encode() + b"\r\n\r\n" + body)
    return connection


def read_reply(connection):
    """The status, headers and JSON of the reply on such a socket, which is then closed."""
    with connection, http.client.HTTPResponse(connection) as reply:
        reply.begin()
        return reply.status, reply.headers, json.loads(reply.read())
