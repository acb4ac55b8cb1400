"""An agent on the protocol's SDK, which does what the JSON in its one argument says."""

import asyncio
import json
import os
import sys
from pathlib import Path

import acp

SCRIPT = json.loads(sys.argv[1])


class Agent:
    def on_connect(self, client):
        self.client = client

    async def initialize(self, protocol_version, **_):
        takes = {"promptCapabilities": {"image": SCRIPT.get("images", False)}}
        return {"protocolVersion": protocol_version, "agentCapabilities": takes}

    async def new_session(self, cwd, **_):
        if SCRIPT.get("logged_out"):
            raise acp.RequestError.auth_required()
        return {"sessionId": "s"}

    async def tell(self, kind, **fields):
        await self.client.session_update(session_id="s", update={"sessionUpdate": kind, **fields})

    async def prompt(self, prompt, **_):
        if SCRIPT.get("dies"):
            print("out of memory", file=sys.stderr, flush=True)
            os._exit(1)
        await self.tell("agent_message_chunk", content={"type": "text", "text": "Let me see."})
        options = [
            {"optionId": k, "name": k, "kind": k}
            for k in ("allow_always", "allow_once", "reject_once")
        ]
        answers = [block.type for block in prompt[1:]]
        for number, call in enumerate(SCRIPT.get("calls", ())):
            call = {"toolCallId": str(number), "title": "a call", **call}
            asked = await self.client.request_permission(
                session_id="s", tool_call=call, options=options
            )
            answers.append(asked.outcome.option_id)
            if answers[-1] == "allow_once":
                for place in call.get("locations", ()):
                    await asyncio.to_thread(Path(place["path"]).write_text, "new")
                await self.tell("tool_call_update", toolCallId=str(number), status="completed")
        await self.tell("usage_update", used=1, size=9, cost={"amount": 0.25, "currency": "USD"})
        if answers:
            await self.tell(
                "agent_message_chunk", content={"type": "text", "text": " ".join(answers)}
            )
        return {"stopReason": SCRIPT.get("stop", "end_turn")}


asyncio.run(acp.run_agent(Agent()))
