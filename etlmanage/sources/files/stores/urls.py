"""Taking the URL of a file apart, and its password out."""

from __future__ import annotations

import re

from etlmanage.secrets.masking import remember

# A user or a password may hold "@", and a password "/", but "host:22/" is no user and password.
URL = re.compile(
    r"(?P<scheme>[\w+.-]+)://(?:(?P<user>[^/:\[]*)(?::(?!\d*/)(?P<password>.*?))?@)?"
    r"(?P<server>[^/@]*)(?P<path>/.*)?",
    re.DOTALL,
)


def links_of(url: str) -> list[str]:
    """The parts of a chain such as `simplecache::s3://bucket/*`."""
    return re.split(r"::(?=[\w+.-]+(?:://|::)|/)", url)


def protocols_of(url: str) -> list[str]:
    """The protocol of each part of a chain, such as `["simplecache", "s3"]`."""
    protocols = []
    for link in links_of(url):
        if match := re.match(r"[\w+.-]+(?=://|$)", link):
            protocols.append(match[0])
    return protocols


def without_password(url: str) -> str:
    """Take the passwords out of a URL, and have them masked wherever a library may repeat them."""
    return "::".join(_link_without_password(link) for link in links_of(url))


def _link_without_password(link: str) -> str:
    parts = URL.fullmatch(link)
    if not parts or parts["password"] is None:
        return link
    remember(parts["password"])
    colon = parts.start("password") - 1
    return link[:colon] + link[parts.end("password") :]


def without_server(url: str) -> str:
    """The path of a URL."""
    return re.sub("^[^/]*//[^/]*", "", url)
