"""A client of a vLLM server."""

import json
import time
import urllib.error
import urllib.request

import psutil


def open_route(url, route, body=None, replica=None):
    data = None if body is None else json.dumps(body).encode()
    headers = {"Content-Type": "application/json"}
    if replica is not None:
        headers["X-data-parallel-rank"] = str(replica)
    return urllib.request.urlopen(urllib.request.Request(url + route, data, headers))


def ask(url, route, body=None, replica=None):
    with open_route(url, route, body, replica) as response:
        text = response.read()
    return json.loads(text) if text.startswith(b"{") else text


def wait_until_up(url, pid):
    while psutil.Process(pid).status() != psutil.STATUS_ZOMBIE:
        try:
            return ask(url, "/health")
        except urllib.error.URLError:
            time.sleep(0.5)
    raise RuntimeError("the server has ended")


def completion(prompt, length, model="base"):
    return {"model": model, "prompt": prompt, "max_tokens": length, "temperature": 0, "ignore_eos": True}


def log_probs(url, prompt, length, model="base", replica=None):
    """Of each token of the greedy continuation."""
    answer = ask(url, "/v1/completions", completion(prompt, length, model) | {"logprobs": 0}, replica)
    return answer["choices"][0]["logprobs"]["token_logprobs"]


def stream(url, prompt, length):
    """Yields the continuation's tokens as they come."""
    body = completion(prompt, length) | {"stream": True, "return_token_ids": True}
    with open_route(url, "/v1/completions", body) as response:
        for line in response:
            if line.startswith(b"data: {"):
                yield from json.loads(line.removeprefix(b"data: "))["choices"][0]["token_ids"]
