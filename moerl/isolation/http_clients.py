"""What a worker changes so that hundreds of calls can each have an HTTP client of their own, such as OpenAI's."""

import asyncio
import os
import ssl
import threading
from collections.abc import Callable
from functools import wraps
from pathlib import Path
from typing import Any


def prepare_for_http_clients() -> None:
    _keep_loopback_from_proxies()
    _mark_collected_connections_closed()
    _load_certificates_on_first_use()


def _mark_collected_connections_closed() -> None:
    """Keep a client that was never closed, as OpenAI's often is, from deafening another call's connection.

    The garbage collector closes its socket, and the client closes it again later. asyncio would then stop reading from
    whichever connection has been given that descriptor since.
    """
    transport_class: Any = vars(asyncio.selector_events)["_SelectorTransport"]
    close_socket = transport_class.__del__

    def finalise(transport: Any) -> None:
        close_socket(transport)
        transport._closing, transport._conn_lost = True, 1

    transport_class.__del__ = finalise


def _keep_loopback_from_proxies() -> None:
    """Have HTTP clients reach the collector's gateway directly. They differ in which spelling they read first."""
    names = "no_proxy", "NO_PROXY"
    for name, hosts in [(name, os.getenv(name) or os.getenv(name.swapcase())) for name in names]:
        os.environ[name] = hosts if hosts == "*" else ",".join(filter(None, [hosts, "127.0.0.1"]))


def _load_certificates_on_first_use() -> None:
    """Put off parsing a file of trusted certificates until its context makes a connection.

    Each new client parses one, which holds the event loop for tens of milliseconds, and the gateway needs none.
    """
    context_class: Any = ssl.SSLContext
    load, lock = context_class.load_verify_locations, threading.Lock()

    def load_later(context: Any, cafile: Any = None, capath: Any = None, cadata: Any = None) -> None:
        if isinstance(cafile, str) and capath is None and cadata is None and Path(cafile).is_file():
            # Only parsing is slow. The bytes are taken now, since the file may be a temporary one.
            vars(context).setdefault("unparsed", []).append(Path(cafile).read_bytes())
        else:
            load(context, cafile, capath, cadata)

    def after_loading(method: Callable[..., Any]) -> Callable[..., Any]:
        @wraps(method)
        def load_first(context: Any, *args: Any, **kwargs: Any) -> Any:
            with lock:
                for certificates in vars(context).pop("unparsed", []):
                    with os.fdopen(os.memfd_create("certificates"), "wb", buffering=0) as file:
                        file.write(certificates)
                        load(context, f"/proc/self/fd/{file.fileno()}")
            return method(context, *args, **kwargs)

        return load_first

    context_class.load_verify_locations = load_later
    for name in ("wrap_bio", "wrap_socket", "get_ca_certs", "cert_store_stats"):
        setattr(context_class, name, after_loading(getattr(context_class, name)))
