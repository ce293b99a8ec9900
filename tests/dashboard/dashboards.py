"""A running `shoal dashboard`, and the runs that its tests look at."""

import http.client
import json
import re
import signal
import sys
import time
from urllib.parse import urlsplit

import shoal


def straggling(cluster):
    class Sampler:
        def generate(self, step):
            print(f"rank {shoal.context().rank} at step {step}")
            with shoal.span("decode"):
                time.sleep(0.4 if shoal.context().rank == 2 else 0.02)

    sampler = cluster.spawn(Sampler, 4)()
    for step in range(6):
        sampler.all(Sampler.generate)(step).result()
    print("ready", flush=True)
    sys.stdin.readline()
    cluster.stop()


def until_ready(driver):
    while (line := driver.read_line()) != "ready":
        assert line or driver.process.poll() is None, driver.stderr
    return driver


def settled(page):
    page.wait_for_selector("body[aria-busy=false]", state="attached")
    return page


def refresh(page):
    with settled(page).expect_response(re.compile("look=1")):
        page.clock.fast_forward("10:00")
    settled(page)


def refresh_until(page, text):
    while text not in settled(page).inner_text("body"):
        refresh(page)


class Dashboard:
    def __init__(self, process):
        self.process = process
        self.greeting = "".join(process.stdout.readline() for _ in range(3))
        assert self.greeting, process.stderr.read()
        self.url = next(word for word in self.greeting.split() if word.startswith("http://127.0.0.1:"))
        self.origin, self.token = self.url.split("#")
        self.port = urlsplit(self.url).port

    def request(self, path, method="GET", **headers):
        """The response and its body."""
        connection = http.client.HTTPConnection("127.0.0.1", self.port)
        try:
            connection.request(method, path, headers={"Authorization": f"Bearer {self.token}", **headers})
            response = connection.getresponse()
            return response, response.read()
        finally:
            connection.close()

    def data(self, query, status=200):
        response, body = self.request(f"/data?{query}")
        assert response.status == status, body
        return json.loads(body)

    def end(self):
        """It prints nothing after its greeting: no requests, no token and no tracebacks."""
        if self.process.returncode is None:
            self.process.send_signal(signal.SIGINT)
            assert (*self.process.communicate(), self.process.returncode) == ("", "", 0)
