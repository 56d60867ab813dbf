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
    return [found[0] for link in links_of(url) if (found := re.match(r"[\w+.-]+(?=://|$)", link))]


def without_password(url: str) -> str:
    """Also has the password masked wherever a library may repeat it."""

    def clean(link: str) -> str:
        found = URL.fullmatch(link)
        if not found or found["password"] is None:
            return link
        remember(found["password"])
        return link[: found.start("password") - 1] + link[found.end("password") :]

    return "::".join(map(clean, links_of(url)))


def without_server(url: str) -> str:
    return re.sub("^[^/]*//[^/]*", "", url)
