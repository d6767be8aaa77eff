"""A client for the retrieval servers of Search-R1, verl-agent and SDAR."""

import ipaddress
import logging
import time
import urllib.parse
import urllib.request
from typing import Any

import httpx

from pcsd_jax.envs.search_qa.data import passage_text
from pcsd_jax.errors import UserError, gist

_TRANSIENT_STATUSES = (429, 500, 502, 503, 504)
_REQUEST_SECONDS, _CHECK_SECONDS = 60.0, 10.0
_FIRST_PAUSE_SECONDS, _LONGEST_PAUSE_SECONDS = 0.25, 10.0

logger = logging.getLogger(__name__)


class RetrievalServer:
    """`wait` is how many seconds a search keeps trying before it fails."""

    def __init__(self, url: str, wait: float) -> None:
        try:
            parts = urllib.parse.urlsplit(url.strip())
            is_valid = parts.scheme in ("http", "https") and bool(parts.hostname) and parts.port != 0
        except ValueError:
            is_valid = False
        if not is_valid:
            raise UserError("env.retriever_url is not a web address. Give one such as http://127.0.0.1:8000/retrieve.")
        parts = parts._replace(path=parts.path.rstrip("/") or "/retrieve")
        self._url, self._wait, self._proxy = parts.geturl(), wait, _proxy_for(parts)
        # Messages are stored with the run, so they leave out a password, and a query that may hold a key.
        self._name = f"The retrieval server at {parts.scheme}://{parts.netloc.rpartition('@')[2]}{parts.path}"
        self._certificates = httpx.create_ssl_context()  # Loading them takes longer than a search.

    def check(self) -> None:
        """Makes one search with less patience, so that a wrong address is reported before a model is loaded."""
        self.search("test", 1, min(self._wait, _CHECK_SECONDS))

    def search(self, query: str, count: int, wait: float | None = None) -> list[str]:
        """Returns the server's best `count` passages."""
        # Search-R1's server reads "queries" and the others read "query". Each ignores the field that it does not know.
        body = {"query": query, "queries": [query], "topk": count, "return_scores": True}
        response = self._post_until_answered(body, wait or self._wait)
        if not response.is_success:
            raise self._error(f"refused a search ({_quote(response)})", "Check env.retriever_url and the server's log.")
        try:
            reply = response.json()
            if any(_reports_error(name.lower(), value) for name, value in reply.items()):
                reply.pop("result", None)
                raise self._error(f"reported an error: {reply!r:.200}", "Fix it, and run the same command again.")
            (hits,) = reply["result"]
            if not isinstance(hits, list):
                raise TypeError
            return [_passage(hit) for hit in hits[:count]]
        except (ValueError, LookupError, TypeError, AttributeError) as error:
            raise self._error(
                f"answered {response.text[:200]!r}, which is not a list of passages",
                "Check env.retriever_url; docs/search-qa.md shows the answer that is expected.",
            ) from error

    def _post_until_answered(self, body: dict[str, Any], wait: float) -> httpx.Response:
        deadline, pause = time.monotonic() + wait, _FIRST_PAUSE_SECONDS
        while True:
            timeout = min(_REQUEST_SECONDS, max(deadline - time.monotonic(), 0.01))
            try:
                with httpx.Client(verify=self._certificates, trust_env=bool(self._proxy), timeout=timeout) as client:
                    response = client.post(self._url, json=body, follow_redirects=True)
                if response.status_code not in _TRANSIENT_STATUSES:
                    return response
                failure = _quote(response)
            except httpx.TransportError as error:
                failure = gist(error) or type(error).__name__
            # httpx raises the last two for a proxy that it cannot use.
            except (httpx.HTTPError, httpx.InvalidURL, ImportError, ValueError) as error:
                raise self._error(f"cannot be searched ({gist(error)})", "Check env.retriever_url.") from error
            if time.monotonic() + pause >= deadline:
                advice = "Start it, or correct env.retriever_url, and run the same command again."
                raise self._error(f"gave no result for {wait:g} s ({failure})", advice)
            if pause == _FIRST_PAUSE_SECONDS:
                logger.warning("%s failed (%s). Trying again.", self._name, failure)
            time.sleep(pause)
            pause = min(2 * pause, _LONGEST_PAUSE_SECONDS)

    def _error(self, what: str, advice: str) -> UserError:
        if self._proxy:
            advice += f" Requests go through the proxy {self._proxy}; to bypass it, add the server's host to no_proxy."
        return UserError(f"{self._name} {what}. {advice}")


def _reports_error(name: str, value: Any) -> bool:
    """A reply with the status 200 can still say in one of its fields that the search failed."""
    if name in ("ok", "success"):
        return value is False
    if name in ("status", "status_code", "code"):
        return str(value).lower().startswith(("err", "fail", "4", "5"))
    # FastAPI's errors have a "detail". A good reply may have "details".
    return bool(value) and (name == "detail" or name.startswith(("err", "exception", "traceback")))


def _passage(hit: Any) -> str:
    """A hit is a document, or holds one beside its score. A reranking server's documents are plain strings."""
    document = hit.get("document", hit) if isinstance(hit, dict) else hit
    return passage_text({"contents": document} if isinstance(document, str) else document)


def _quote(response: httpx.Response) -> str:
    # A redirect with the status 301 or 302 turns the request into a GET, which the server then refuses.
    redirect = f" after a redirect to {response.url.path}" if response.history else ""
    return f"status {response.status_code}{redirect}: {' '.join(response.text.split())[:200]!r}"


def _proxy_for(url: urllib.parse.SplitResult) -> str:
    """Returns the proxy that the environment names for this address, without any password, or "" for none."""
    try:  # A proxy would take this machine's address for its own.
        address = ipaddress.ip_address(url.hostname or "")
        is_local = address.is_loopback or address.is_unspecified
    except ValueError:
        is_local = url.hostname == "localhost"
    if is_local or urllib.request.proxy_bypass(url.netloc):
        return ""
    proxies = urllib.request.getproxies()
    return proxies.get(url.scheme, proxies.get("all", "")).rpartition("@")[2]
