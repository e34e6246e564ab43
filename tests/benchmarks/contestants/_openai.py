"""Both peers reach the server through the `openai` package, with the same settings."""

import httpx2
import openai

from . import POOL


def client_options(url):
    return {
        "base_url": url,
        "api_key": "unused",
        "max_retries": 0,
        "timeout": 600,
        "http_client": openai.DefaultAsyncHttpxClient(limits=httpx2.Limits(**POOL)),
    }
