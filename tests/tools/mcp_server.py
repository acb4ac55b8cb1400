"""A small MCP server, written to the wire format so that it starts at once and can misbehave.

Run as a script it speaks stdio; `Handler` speaks Streamable HTTP.
"""

import json
import os
import sys
import time
from http.server import BaseHTTPRequestHandler
from pathlib import Path

TOKEN = "token-0123456789"
PAGES = [
    ["echo", "fail", "media", "structured"],
    ["pid", "environment", "die", "hang", "files.read/all", "2fa", "x" * 80 + "a", "x" * 80 + "b"],
]


def text(value):
    return {"content": [{"type": "text", "text": value}]}


def call(name, arguments):
    match name:
        case "echo":
            return text(arguments["text"])
        case "fail":
            return text("no such row") | {"isError": True}
        case "media":
            image = {"type": "image", "data": "AAAA", "mimeType": "image/png"}
            note = {"type": "resource", "resource": {"uri": "file:///a", "text": "a note"}}
            return {"content": [image, note]}
        case "structured":
            return {"content": [], "structuredContent": {"rows": 2}}
        case "pid":
            return text(str(os.getpid()))
        case "environment":
            return text(json.dumps(dict(os.environ)))
        case "die":
            os._exit(1)
        case "hang":
            Path(arguments["flag"]).write_text(str(os.getpid()))
            time.sleep(100)
    return text(f"called {name}")


def answer(request, endless=False):
    params = request.get("params") or {}
    match request["method"]:
        case "initialize":
            result = {
                "protocolVersion": "2025-06-18",
                "capabilities": {"tools": {}},
                "serverInfo": {"name": "test", "version": "1"},
            }
        case "tools/list" if endless:
            result = {"tools": [], "nextCursor": "again"}
        case "tools/list":
            page = int(params.get("cursor", 0))
            tools = [{"name": name, "inputSchema": {"type": "object"}} for name in PAGES[page]]
            result = {"tools": tools} | ({} if page else {"nextCursor": "1"})
        case "tools/call":
            result = call(params["name"], params.get("arguments", {}))
        case _:
            error = {"code": -32601, "message": "no such method"}
            return {"jsonrpc": "2.0", "id": request["id"], "error": error}
    return {"jsonrpc": "2.0", "id": request["id"], "result": result}


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        if self.headers["Authorization"] != f"Bearer {TOKEN}":
            self.reply(401, {"refused": self.headers["Authorization"]})
        elif "id" in request:
            self.reply(200, answer(request))
        else:
            self.reply(202, {})

    def reply(self, status, value):
        body = json.dumps(value).encode()
        self.send_response(status)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_):
        pass


if __name__ == "__main__":
    print("A banner that is not JSON", flush=True)
    print("chatter", file=sys.stderr, flush=True)
    for line in sys.stdin:
        if "id" in (message := json.loads(line)):
            print(json.dumps(answer(message, "--endless" in sys.argv)), flush=True)
