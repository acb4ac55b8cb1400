"""The wire formats. Each writes a request's body and reads a reply's events, and does no I/O.

A new one is a module here with a `Wire` and a `Reader`, a row in `WIRES`, and its name in
`providers.WireFormat`.
"""

from teamrunner.llm.providers import WireFormat
from teamrunner.llm.wire.base import Wire
from teamrunner.llm.wire.chat import Chat
from teamrunner.llm.wire.messages import Messages
from teamrunner.llm.wire.responses import Responses

WIRES: dict[WireFormat, type[Wire]] = {"chat": Chat, "responses": Responses, "messages": Messages}
