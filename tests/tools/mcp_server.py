"""A small MCP server, written to the wire format so that it starts at once and can misbehave.

Run as a script it speaks stdio; `Handler` speaks Streamable HTTP.
"""

import json
import os
import sys
import time
from http.server import BaseHTTPRequestHandler
from pathlib import Path
from uuid import uuid4

TOKEN = "token-0123456789"
PAGES = [
    ["echo", "fail", "media", "structured"],
    ["pid", "environment", "die", "hang", "files.read/all", "2fa", "x" * 80 + "a", "x" * 80 + "b"],
]
ODD = {
    "union": {"oneOf": [{"properties": {"id": {}}, "required": ["id"]}, {"required": ["url"]}]},
    "bare_array": {"type": "object", "properties": {"rows": {"type": "array"}}},
    "untyped": {"properties": {"$filter": {"type": "string"}}, "required": ["$filter"]},
    "absent": None,
    "php": {"type": "object", "properties": [], "required": None},
    "scalar": {"type": "string"},
    "files.read": {"type": "object"},
    "files_read": {"type": "object"},
    "read": {"type": "object"},
}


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
        case "2fa" if arguments:
            return arguments  # Whatever result a test asks for.
        case "untyped" | "union":
            return text(json.dumps(arguments))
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


def answer(request, endless=False, odd=False):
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
        case "tools/list" if odd:
            tools = [{"name": n, "inputSchema": s, "outputSchema": {}} for n, s in ODD.items()]
            result = {"tools": [*tools, {"description": "Nameless"}]}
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
        elif request["method"] == "initialize":
            self.server.sessions.append(uuid4().hex)
            self.reply(200, answer(request))
        elif self.headers["Mcp-Session-Id"] not in (None, *self.server.sessions[-1:]):
            error = {"code": -32000, "message": "Bad Request: No valid session ID provided"}
            self.reply(self.server.lost_status, {"jsonrpc": "2.0", "id": None, "error": error})
        elif "id" in request:
            self.reply(200, answer(request))
        else:
            self.reply(202, {})

    def reply(self, status, value):
        body = json.dumps(value).encode()
        self.send_response(status)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(body)))
        if self.server.sessions and status == 200:
            self.send_header("Mcp-Session-Id", self.server.sessions[-1])
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_):
        pass


if __name__ == "__main__":
    print("A banner that is not JSON", flush=True)
    print("chatter", file=sys.stderr, flush=True)
    for line in sys.stdin:
        if "id" in (message := json.loads(line)):
            params = message.get("params") or {}
            arguments = params.get("arguments", {})
            if arguments.get("hold"):
                held = message
                continue
            if step := arguments.get("progress"):
                news = {"progressToken": held["params"]["_meta"]["progressToken"], "progress": step}
                note = {"jsonrpc": "2.0", "method": "notifications/progress", "params": news}
                print(json.dumps(note), flush=True)
            if arguments.get("release"):
                print(json.dumps(answer(held)), flush=True)
            reply = answer(message, "--endless" in sys.argv, "--odd" in sys.argv)
            print(json.dumps(reply), flush=True)
