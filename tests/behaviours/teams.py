"""The members that the behaviours are shown with."""

import anyio

from teamrunner import Agent, Permissions, ask_later, current_call
from teamrunner.testing import ScriptedModel


async def asks(prompt):
    call = current_call()
    return await call.ask("Which colour?") if call.task.id.startswith("ask") else "plain"


class Hold:
    """Stops whoever calls it, until the test lets go."""

    def __init__(self):
        self.reached, self.open = anyio.Event(), anyio.Event()

    async def __call__(self, prompt=None):
        self.reached.set()
        await self.open.wait()
        return "held"


class Shop:
    """A built-in worker that makes the `turns` given, and then reports what its tools returned."""

    def __init__(self, *turns, approver=ask_later):
        self.done, self.hold = [], Hold()

        async def refund(amount: int, reason: str = "") -> str:
            """Pay back."""
            self.done.append(amount)
            return f"refunded {amount}{reason}"

        async def look() -> str:
            """Look the order up."""
            self.done.append("look")
            return "found"

        async def wait() -> str:
            """Take long."""
            return await self.hold()

        async def pay() -> str:
            """Pay an account that a person names."""
            self.done.append(await current_call().ask("Which account?"))
            return "paid"

        def reply(request):
            made = sum(bool(each.tool_calls) for each in request.messages)
            results = [each.text for each in request.messages if each.role == "tool"]
            return turns[made] if made < len(turns) else " | ".join(results)

        self.model = ScriptedModel(reply)
        tools, rules = [refund, look, wait, pay], Permissions(ask=["refund", "pay"])
        self.agent = Agent(self.model, tools=tools, approver=approver, permissions=rules)

    def has_read(self, text):
        """Say for each model call whether the text was in its request."""
        return [any(text in m.text for m in each.messages) for each in self.model.requests]
