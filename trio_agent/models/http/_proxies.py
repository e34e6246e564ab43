"""Which proxy the environment names for a URL."""

import contextlib
import ipaddress
import urllib.request

import httpx


def proxy_for(url: httpx.URL) -> str | None:
    proxies = urllib.request.getproxies()
    proxy = proxies.get(url.scheme) or proxies.get("all")
    if not proxy or any(map(urllib.request.proxy_bypass, (url.netloc.decode(), url.host))):
        return None
    if any(_is_in_range(url.host, entry) for entry in proxies.get("no", "").split(",")):
        return None
    return proxy if "://" in proxy else f"http://{proxy}"


def _is_in_range(host: str, entry: str) -> bool:
    """urllib compares names only, but NO_PROXY often has ranges such as 10.0.0.0/8."""
    with contextlib.suppress(ValueError):  # One of the two is a name.
        network = entry.strip().replace("[", "").replace("]", "")
        return ipaddress.ip_address(host) in ipaddress.ip_network(network, strict=False)
    return False
