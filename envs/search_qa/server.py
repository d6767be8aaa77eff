"""A client for the retrieval servers of Search-R1, verl-agent and SDAR."""

import asyncio
import concurrent.futures
import ipaddress
import logging
import time
import urllib.parse
import urllib.request
from typing import Any

import httpx
import tenacity

from pcsd_jax.envs.search_qa.index import passage_text
from pcsd_jax.errors import UserError, gist

_PASSING_STATUSES = (429, 500, 502, 503, 504)  # These may go away by themselves, so the request is tried again.
_REQUEST_SECONDS = 60.0
_FIRST_PAUSE_SECONDS, _LONGEST_PAUSE_SECONDS = 0.25, 10.0
_CHECK_SECONDS = 10.0

logger = logging.getLogger(__name__)


class _PassingFailure(Exception):
    """A request that is worth trying again."""


class RetrievalServer:
    """`wait` is how many seconds a search keeps trying before it stops the run."""

    def __init__(self, url: str, wait: float) -> None:
        self.url = _retrieve_url(url)
        self._wait = wait
        self._proxy = _proxy_for(self.url)
        self._certificates = httpx.create_ssl_context()  # Loading them takes longer than a search.

    def search(self, query: str, count: int) -> list[str]:
        """The server's best `count` passages."""
        return self._search(query, count, self._wait)

    def check(self) -> None:
        """Makes one search with less patience, so that a wrong address is reported before a model is loaded."""
        self._search("test", 1, min(self._wait, _CHECK_SECONDS))

    def _search(self, query: str, count: int, wait: float) -> list[str]:
        # Search-R1's server reads "queries" and the others read "query". Each ignores the field that it does not know.
        body = {"query": query, "queries": [query], "topk": count, "return_scores": True}
        # Only an asynchronous request can be cancelled while its reply trickles in. It gets a thread of its own
        # because a notebook's thread already runs an event loop.
        with concurrent.futures.ThreadPoolExecutor(1) as thread:
            response = thread.submit(asyncio.run, self._post_until_answered(body, wait)).result()
        if not response.is_success:
            raise self._error(f"refused a search ({_quote(response)})", "Check env.retriever_url and the server's log.")
        try:
            reply = response.json()
            if errors := _reported_errors(reply):
                raise self._error(f"reported an error: {errors!r:.200}", "Fix it, and run the same command again.")
            (hits,) = reply["result"]
            if not isinstance(hits, list):
                raise TypeError
            return [_passage(hit) for hit in hits[:count]]
        except (ValueError, LookupError, TypeError, AttributeError) as error:
            raise self._error(
                f"answered {response.text[:200]!r}, which is not a list of passages",
                "Check env.retriever_url; docs/search-qa.md shows the answer that is expected.",
            ) from error

    async def _post_until_answered(self, body: dict[str, Any], wait: float) -> httpx.Response:
        deadline = time.monotonic() + wait
        retrying = tenacity.AsyncRetrying(
            retry=tenacity.retry_if_exception_type(_PassingFailure),
            wait=tenacity.wait_exponential(_FIRST_PAUSE_SECONDS, _LONGEST_PAUSE_SECONDS),
            stop=tenacity.stop_before_delay(wait),
            before_sleep=self._warn_of_first_failure,
            reraise=True,
        )
        try:
            return await retrying(self._post, body, deadline)
        except _PassingFailure as failure:
            raise self._error(
                f"gave no result for {wait:g} s ({failure})",
                "Start it, or correct env.retriever_url, and run the same command again.",
            ) from failure
        # httpx raises the last two for a proxy that it cannot use.
        except (httpx.HTTPError, httpx.InvalidURL, ImportError, ValueError) as error:
            raise self._error(f"cannot be searched ({gist(error)})", "Check env.retriever_url.") from error

    async def _post(self, body: dict[str, Any], deadline: float) -> httpx.Response:
        client = httpx.AsyncClient(
            verify=self._certificates, trust_env=bool(self._proxy), follow_redirects=True, timeout=None
        )
        try:
            async with client, asyncio.timeout(min(_REQUEST_SECONDS, deadline - time.monotonic())):
                response = await client.post(self.url, json=body)
        except TimeoutError as error:
            raise _PassingFailure("no whole reply came in time") from error
        except httpx.TransportError as error:
            raise _PassingFailure(gist(error) or type(error).__name__) from error
        if response.status_code in _PASSING_STATUSES:
            raise _PassingFailure(_quote(response))
        return response

    def _warn_of_first_failure(self, state: tenacity.RetryCallState) -> None:
        if state.attempt_number == 1 and state.outcome:
            logger.warning("The retrieval server at %s failed (%s). Trying again.", self.url, state.outcome.exception())

    def _error(self, what: str, advice: str) -> UserError:
        if self._proxy:
            advice += f" Requests go through the proxy {self._proxy}; to bypass it, add the server's host to no_proxy."
        return UserError(f"The retrieval server at {self.url} {what}. {advice}")


def _reported_errors(reply: dict[str, Any]) -> dict[str, Any]:
    """The fields by which a reply with the status 200 still says that the search failed."""

    def reports_error(name: str, value: Any) -> bool:
        if name in ("ok", "success"):
            return value is False
        if name in ("status", "status_code", "code"):
            return str(value).lower().startswith(("err", "fail", "4", "5"))
        # FastAPI's errors have a "detail". A good reply may have "details".
        return bool(value) and (name == "detail" or name.startswith(("err", "exception", "traceback")))

    if not any(reports_error(name.lower(), value) for name, value in reply.items()):
        return {}
    return {name: value for name, value in reply.items() if name != "result"}


def _passage(hit: Any) -> str:
    """A hit is a document, or holds one beside its score. A reranking server's documents are plain strings."""
    document = hit.get("document", hit) if isinstance(hit, dict) else hit
    return passage_text({"contents": document} if isinstance(document, str) else document)


def _quote(response: httpx.Response) -> str:
    # A redirect with the status 301 or 302 turns the request into a GET, which the server then refuses.
    redirect = f" after a redirect to {response.url}" if response.history else ""
    return f"status {response.status_code}{redirect}: {' '.join(response.text.split())[:200]!r}"


def _proxy_for(url: str) -> str:
    """The proxy that the environment names for this address, without any password, or "" for none."""
    parts = urllib.parse.urlsplit(url)
    if _is_this_machine(parts.hostname or "") or urllib.request.proxy_bypass(parts.netloc):
        return ""
    proxies = urllib.request.getproxies()
    return proxies.get(parts.scheme, proxies.get("all", "")).rpartition("@")[2]


def _is_this_machine(host: str) -> bool:
    """A proxy would take such an address for its own."""
    try:
        address = ipaddress.ip_address(host)
    except ValueError:
        return host == "localhost"
    return address.is_loopback or address.is_unspecified


def _retrieve_url(url: str) -> str:
    """The URL, with the usual path if it has none."""
    try:
        parts = urllib.parse.urlsplit(url.strip())
        is_valid = parts.scheme in ("http", "https") and bool(parts.hostname) and parts.port != 0
    except ValueError:
        is_valid = False
    if not is_valid:
        raise UserError(f"env.retriever_url is {url!r}. Give an address such as http://127.0.0.1:8000/retrieve.")
    return parts._replace(path=parts.path.rstrip("/") or "/retrieve").geturl()
