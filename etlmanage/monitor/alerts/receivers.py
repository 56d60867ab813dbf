"""Sending a message to the URLs of ETLMANAGE_NOTIFY, in a bounded time."""

from __future__ import annotations

import logging
import os
import re
import threading
import time
from contextvars import ContextVar
from typing import Any

import apprise

from etlmanage.model.encoding import digest
from etlmanage.monitor.alerts.outbox import Message
from etlmanage.secrets.masking import mask, notify_urls

SECONDS = 8.0
"""How long a message waits for its receivers."""

# Apprise escapes markup for most services, but hands mentions and links to some as they are.
_LIVE = re.compile(r"(?<!\w)@(?=[\w&])|<(?=[!#]|\w+:)|\](?=\()")
_ZERO_WIDTH_SPACE = "\u200b"

# Without these, Apprise uses a pool of threads that the interpreter waits for at exit.
_HERE = apprise.AppriseAsset(async_mode=False, service_timeout=0)

log = logging.getLogger("etlmanage")

_hung_until: dict[str, float] = {}
"""So that a process with many runs does not wait in each."""
_is_sending = ContextVar("etlmanage_is_sending", default=False)


class Receivers:
    """The URLs of ETLMANAGE_NOTIFY, for one round of messages.

    One that refuses a message gets no later one of that job, so that they arrive in order. One
    that hangs gets no more at all.
    """

    def __init__(self, *, is_run: bool) -> None:
        self._behind: set[tuple[str, int]] = set()
        self._left: dict[str, tuple[int, Any]] = {}
        self._names: set[str] = set()
        urls = dict.fromkeys(notify_urls(os.environ["ETLMANAGE_NOTIFY"]))
        for place, url in enumerate(urls, 1):
            # It is stored, so it is made of the URL without its secrets.
            service = _quietly(apprise.Apprise.instantiate, url, asset=_HERE)
            name = digest(service.url(privacy=True) if service else "")[:12]
            while name in self._names:
                name += "+"
            self._names.add(name)
            is_resting = is_run and time.monotonic() < _hung_until.get(name, 0)
            if service and not is_resting:
                self._left[name] = (place, service)
            elif not service:
                log.warning(
                    "URL %d of ETLMANAGE_NOTIFY is not one that Apprise knows, so it gets no "
                    "alerts. To see why: apprise --dry-run -vv URL",
                    place,
                )

    @property
    def any_left(self) -> bool:
        return bool(self._left)

    def send(self, message: Message) -> tuple[list[str], bool]:
        """The names of all that have it now, and whether that is everyone."""
        sent = list(message.sent_to)
        content = {
            "title": _as_text(" ".join(message.title.split())),
            "body": _as_text(message.body),
            "body_format": apprise.NotifyFormat.TEXT,
            "notify_type": "success" if message.is_good else "failure",
        }

        def send(name: str, service: Any) -> None:
            if _quietly(apprise.Apprise(service, _HERE).notify, **content):
                sent.append(name)

        # Side by side, and as daemons: a receiver may hang beyond any timeout of its own.
        skipped = {*sent, *(name for name, id in self._behind if id == message.job_id)}
        lacking = {name: one for name, one in self._left.items() if name not in skipped}
        threads = [
            threading.Thread(target=send, args=(name, service), daemon=True)
            for name, (_, service) in lacking.items()
        ]
        deadline = time.monotonic() + SECONDS
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join(max(deadline - time.monotonic(), 0))
        has_it = list(sent)
        for name in lacking.keys() - has_it:
            place, service = lacking[name]
            self._behind.add((name, message.job_id))
            if time.monotonic() > deadline - SECONDS / 2:
                del self._left[name]
                _hung_until[name] = time.monotonic() + 60
            log.warning(
                "URL %d of ETLMANAGE_NOTIFY (%s) did not take an alert. The next etlmanage check "
                "tries again. To see why: apprise -vv -b test URL",
                *(place, service.service_name),
            )
        return has_it, self._names <= set(has_it)


def _as_text(text: str) -> str:
    return _LIVE.sub(rf"\g<0>{_ZERO_WIDTH_SPACE}", mask(text))


def _quietly(call: Any, *args: Any, **kwargs: Any) -> Any:
    """None if it raises. Apprise and urllib3 log URLs, and any part of one may be the secret."""
    for name in list(logging.root.manager.loggerDict):
        if name.partition(".")[0] in ("apprise", "urllib3"):
            logging.getLogger(name).addFilter(_is_not_ours)
    token = _is_sending.set(True)
    try:
        return call(*args, **kwargs)
    except Exception:
        return None
    finally:
        _is_sending.reset(token)


def _is_not_ours(record: logging.LogRecord) -> bool:
    return not _is_sending.get()
