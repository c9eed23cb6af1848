"""Asking a cluster's monitor over HTTP, as one user."""

import http.client
import json
from typing import NamedTuple
from urllib.parse import urlsplit

from remote.protocol import messages as m


class Answer(NamedTuple):
    status: int
    headers: http.client.HTTPMessage
    body: bytes

    def json(self):
        assert self.status == 200, self
        return json.loads(self.body)


class Visitor:
    """`url` is what `xparl monitor` printed."""

    def __init__(self, url):
        self.url, self.where, self.key = url, urlsplit(url).netloc, url.rpartition("key=")[2]

    @classmethod
    def of(cls, machine, token=None):
        """As `printed_by`, from the master that the machine started."""
        url = machine.ask(m.Hello(), m.Welcome, token).settings.monitor_url
        return cls(f"{url}/?key={machine.ask(m.GetMonitorKey(), m.MonitorKey, token).key}")

    @classmethod
    def printed_by(cls, machine, token=None):
        return cls(machine.xparl("monitor", env={"XPARL_TOKEN": token} if token else {}).stdout.strip())

    def ask(self, path, method="GET", headers=None):
        """With the key as a bearer token, unless `headers` are given."""
        connection = http.client.HTTPConnection(self.where, timeout=60)
        try:
            bearer = {"Authorization": f"Bearer {self.key}"}
            connection.request(method, path, headers=bearer if headers is None else headers)
            response = connection.getresponse()
            return Answer(response.status, response.headers, response.read())
        finally:
            connection.close()

    def get(self, path):
        return self.ask(path).json()

    def is_served(self):
        try:
            return self.ask("/ui/whoami").status == 200
        except ConnectionError:
            return False
