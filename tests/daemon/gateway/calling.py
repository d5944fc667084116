"""Calls a gateway as its users do, and checks replies against the types of OpenAI's own package."""

import json
import re
from functools import cache

import httpx
import openai
import pydantic

KEY = "sk-only-for-these-tests"
PATH = "/v1/chat/completions"
HELLO = [{"role": "user", "content": "The capital of France is"}]
ENDLESS = {"ignore_eos": True}

_adapter = cache(pydantic.TypeAdapter)


def url_of(peer):
    return re.search(r"url=(\S+)", peer.log)[1]


def official_client(url):
    return openai.OpenAI(
        base_url=f"{url}/v1",
        api_key=KEY,
        max_retries=0,
        http_client=openai.DefaultHttpxClient(trust_env=False),
        _strict_response_validation=True,
    )


def plain_client(url, **options):
    headers = {"authorization": f"Bearer {KEY}"}
    return httpx.Client(base_url=url, headers=headers, trust_env=False, timeout=90, **options)


def data_of(lines):
    return [json.loads(line[6:]) for line in lines if line.startswith("data: {")]


def comments_of(lines, name):
    return [json.loads(line.split(" ", 2)[2]) for line in lines if line.startswith(f": {name} ")]


def strictly(kind, data):
    """The package itself would turn "1" into 1."""
    return _adapter(kind).validate_python(data, strict=True)


def error_of(response):
    error = response.json()["error"]
    assert error.keys() == {"message", "type", "param", "code"}
    return response.status_code, error["code"], error["param"]
