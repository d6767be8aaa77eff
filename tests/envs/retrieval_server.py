"""A loopback retrieval server that behaves as the FastAPI servers of verl-agent and Search-R1 do."""

import contextlib
import http.server
import json

from loopback import loopback_server


class Handler(http.server.BaseHTTPRequestHandler):
    def do_POST(self):
        server = self.server
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        server.requests.append(request)
        if failure := next(server.failures, None):
            return self.fail(failure)
        if self.path in ("/307", "/301"):
            self.send_response(int(self.path[1:]))
            self.send_header("Location", "/retrieve")
            return self.end_headers()
        if not self.path.endswith("/retrieve"):  # A proxy is given the whole address.
            return self.send_error(404)
        if server.field not in request:
            return self.send_error(422)
        queries = request["queries"] if server.field == "queries" else [request["query"]]
        results = [[{"id": "0", "contents": text} for text in server.search(q, request["topk"])] for q in queries]
        if server.gives_scores:
            results = [[{"document": document, "score": 1.0} for document in documents] for documents in results]
        self.send_response(200)
        self.end_headers()
        self.wfile.write(server.fixed_reply or json.dumps({"result": results}).encode())

    def do_GET(self):
        self.send_error(405)

    def fail(self, failure):
        if failure == "cut short":
            self.wfile.write(b'HTTP/1.0 200 OK\r\nContent-Length: 99\r\n\r\n{"result"')
        elif failure != "hang up":
            self.send_error(failure)

    def log_message(self, *arguments):
        pass


@contextlib.contextmanager
def serving(search, field="query"):
    """`search(query, count)` gives passages. Set `failures` to an iterator of statuses to answer with first."""
    with loopback_server(Handler) as server:
        server.search, server.field, server.gives_scores = search, field, True
        server.requests, server.failures, server.fixed_reply = [], iter(()), None
        server.url += "/retrieve"
        yield server
