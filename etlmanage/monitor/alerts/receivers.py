"""Sending a message to the URLs of ETLMANAGE_NOTIFY, in a bounded time."""

from __future__ import annotations

import logging
import os
import re
import threading
import time
from collections.abc import Collection
from contextvars import ContextVar
from typing import Any

import apprise

from etlmanage.model.encoding import digest
from etlmanage.model.frozen import frozen
from etlmanage.monitor.alerts.outbox import Message
from etlmanage.secrets.masking import mask_own_message, notify_urls

SECONDS = 8.0
"""How long a message waits for its receivers."""
_PAUSE_SECONDS = 60
"""How long the runs of this process leave out a receiver that has hung."""

# Apprise escapes markup for most services, but hands mentions and links to some as they are.
_MENTION_OR_LINK = re.compile(r"(?<!\w)@(?=[\w&])|<(?=[!#]|\w+:)|\](?=\()")
_ZERO_WIDTH_SPACE = "\u200b"

# Without these, Apprise uses a pool of threads that the interpreter waits for at exit.
_NO_THREAD_POOL = apprise.AppriseAsset(async_mode=False, service_timeout=0)

log = logging.getLogger("etlmanage")

_paused_until: dict[str, float] = {}
"""By name, the receivers that have hung, so that not every run of a process waits for them."""
_is_sending = ContextVar("etlmanage_is_sending", default=False)


@frozen
class _Receiver:
    name: str
    """A digest of its URL without the secrets, since it is stored."""
    place: int
    """Its number among the URLs, for a log."""
    service: Any


class Receivers:
    """The URLs of ETLMANAGE_NOTIFY, for one round of messages.

    One that refuses a message gets no later one of that job, so that they arrive in order. One
    that hangs gets no more at all.
    """

    def __init__(self, *, is_run: bool) -> None:
        self._all_names: set[str] = set()
        self._usable: dict[str, _Receiver] = {}
        self._refusals: set[tuple[str, int]] = set()
        """The name of each receiver that has refused a message, with the id of that job."""
        urls = dict.fromkeys(notify_urls(os.environ["ETLMANAGE_NOTIFY"]))
        for place, url in enumerate(urls, 1):
            service = _quietly(apprise.Apprise.instantiate, url, asset=_NO_THREAD_POOL)
            name = digest(service.url(privacy=True) if service else "")[:12]
            while name in self._all_names:  # two URLs may differ only in their secrets
                name += "+"
            self._all_names.add(name)
            is_paused = is_run and time.monotonic() < _paused_until.get(name, 0)
            if not service:
                log.warning(
                    "URL %d of ETLMANAGE_NOTIFY is not one that Apprise knows, so it gets no "
                    "alerts. To see why: apprise --dry-run -vv URL",
                    place,
                )
            elif not is_paused:
                self._usable[name] = _Receiver(name=name, place=place, service=service)

    @property
    def any_usable(self) -> bool:
        return bool(self._usable)

    def are_all_among(self, names: Collection[str]) -> bool:
        return self._all_names <= set(names)

    def send(self, message: Message) -> list[str]:
        """Send a message to those that lack it. Returns the names of all that have it now."""
        pending = [
            receiver
            for name, receiver in self._usable.items()
            if name not in message.sent_to and (name, message.job_id) not in self._refusals
        ]
        content = _content(message)
        deadline = time.monotonic() + SECONDS
        accepted = _send_side_by_side(content, pending, deadline)
        for receiver in pending:
            if receiver.name not in accepted:
                has_hung = time.monotonic() > deadline - SECONDS / 2
                self._note_refusal(receiver, message, has_hung=has_hung)
        return message.sent_to + accepted

    def _note_refusal(self, receiver: _Receiver, message: Message, *, has_hung: bool) -> None:
        self._refusals.add((receiver.name, message.job_id))
        if has_hung:
            del self._usable[receiver.name]
            _paused_until[receiver.name] = time.monotonic() + _PAUSE_SECONDS
        log.warning(
            "URL %d of ETLMANAGE_NOTIFY (%s) did not take an alert. The next etlmanage check "
            "tries again. To see why: apprise -vv -b test URL",
            receiver.place,
            receiver.service.service_name,
        )


def _content(message: Message) -> dict[str, Any]:
    """The arguments of Apprise's `notify`."""
    return {
        "title": _as_inert_text(" ".join(message.title.split())),
        "body": _as_inert_text(message.body),
        "body_format": apprise.NotifyFormat.TEXT,
        "notify_type": "success" if message.is_good else "failure",
    }


def _send_side_by_side(
    content: dict[str, Any], receivers: list[_Receiver], deadline: float
) -> list[str]:
    """Send to all at once, and return the names of those that have accepted by the deadline."""
    accepted = []

    def send(receiver: _Receiver) -> None:
        if _quietly(apprise.Apprise(receiver.service, _NO_THREAD_POOL).notify, **content):
            accepted.append(receiver.name)

    # As daemons, since a receiver may hang beyond any timeout of its own.
    threads = [
        threading.Thread(target=send, args=(receiver,), daemon=True) for receiver in receivers
    ]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join(max(deadline - time.monotonic(), 0))
    return list(accepted)  # a copy, since a late thread may still add to it


def _as_inert_text(text: str) -> str:
    """Mask the secrets in a text, and break up what a service would take for a mention or link."""
    masked = mask_own_message(text)  # the errors that it quotes were masked when they were stored
    return _MENTION_OR_LINK.sub(rf"\g<0>{_ZERO_WIDTH_SPACE}", masked)


def _quietly(call: Any, *args: Any, **kwargs: Any) -> Any:
    """Make a call with the logs of Apprise and urllib3 dropped. None if it raises.

    They log URLs, and any part of one may be the secret.
    """
    for name in list(logging.root.manager.loggerDict):
        if name.partition(".")[0] in ("apprise", "urllib3"):
            logging.getLogger(name).addFilter(_is_not_from_sending)
    token = _is_sending.set(True)
    try:
        return call(*args, **kwargs)
    except Exception:
        return None
    finally:
        _is_sending.reset(token)


def _is_not_from_sending(record: logging.LogRecord) -> bool:
    return not _is_sending.get()
