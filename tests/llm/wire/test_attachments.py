"""Images and files in user turns and in tool results, in each wire format."""

from base64 import b64encode

import httpx
import pytest

from teamrunner.core.content import Attachment
from teamrunner.llm.client import llm_client
from teamrunner.llm.protocol import BadRequestError, Message, ToolCall
from tests.support.model_calls import KEY, ask, client_for
from tests.support.model_server import Failure, ModelServer

pytestmark = pytest.mark.anyio


@pytest.fixture
def anyio_backend():
    return "asyncio"


IMAGE = Attachment(b"\x89PNG\r\n\x1a\npixels", "image/png", "chart.png")
PAPER = Attachment(b"%PDF-1.7 <</Type/Page>>", "application/pdf", "paper.pdf")
TABLE = Attachment(b"a,b\n</file>", "text/csv", "table.csv")
PNG, PDF = b64encode(IMAGE.data).decode(), b64encode(PAPER.data).decode()
PNG_URL, PDF_URL = f"data:image/png;base64,{PNG}", f"data:application/pdf;base64,{PDF}"
PARTS = {
    "chat": [
        {"type": "text", "text": "Look."},
        {"type": "image_url", "image_url": {"url": PNG_URL}},
        {"type": "file", "file": {"filename": "paper.pdf", "file_data": PDF_URL}},
    ],
    "responses": [
        {"type": "input_text", "text": "Look."},
        {"type": "input_image", "image_url": PNG_URL, "detail": "auto"},
        {"type": "input_file", "filename": "paper.pdf", "file_data": PDF_URL},
    ],
    "messages": [
        {"type": "text", "text": "Look."},
        {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": PNG}},
        {
            "type": "document",
            "source": {"type": "base64", "media_type": "application/pdf", "data": PDF},
            "title": "paper.pdf",
        },
    ],
}
TOOL_TURNS = (
    "Read both.",
    Message("assistant", "", (ToolCall("c1", "read", "{}"), ToolCall("c2", "read", "{}"))),
    Message("tool", "Look.", tool_call_id="c1", attachments=(IMAGE, PAPER)),
    Message("tool", "Nothing.", tool_call_id="c2"),
)


async def sent(wire, request, answer="ok"):
    with ModelServer(answer) as server:
        await client_for(server, wire).complete(request)
    return server.requests[-1]


def turns_of(request):
    return request.body.get("messages") or request.body["input"]


async def test_a_user_turn_has_its_text_and_then_its_attachments(wire):
    request = await sent(wire, ask(Message("user", "Look.", attachments=(IMAGE, PAPER))))
    assert turns_of(request)[0]["content"] == PARTS[wire]
    assert request.attachments == [(each.media_type, each.data) for each in (IMAGE, PAPER)]


async def test_an_image_with_no_text_has_no_blank_part(wire):
    request = await sent(wire, ask(Message("user", " ", attachments=(IMAGE,))))
    assert turns_of(request)[0]["content"] == [PARTS[wire][1]]


async def test_responses_and_messages_have_attachments_inside_the_tool_result():
    assert turns_of(await sent("responses", ask(*TOOL_TURNS)))[3]["output"] == PARTS["responses"]
    results = turns_of(await sent("messages", ask(*TOOL_TURNS)))[2]["content"]
    assert [result["content"] for result in results] == [PARTS["messages"], "Nothing."]


@pytest.mark.parametrize("later", [(), (Message("assistant", "Seen."), "Thanks.")])
async def test_chat_has_a_tools_attachments_in_a_user_turn_after_all_the_results(later):
    turns = turns_of(await sent("chat", ask(*TOOL_TURNS, *later)))
    assert [turn["role"] for turn in turns[2:5]] == ["tool", "tool", "user"]
    assert len(turns) == 5 + len(later)
    assert turns[2]["content"].startswith("Look.")
    label, *parts = turns[4]["content"]
    assert "c1" in label["text"]
    assert parts == PARTS["chat"][1:]


async def test_a_text_file_is_sent_as_fenced_text(wire):
    request = await sent(wire, ask(Message("user", "Sum it.", attachments=(TABLE,))))
    assert request.prompt == 'Sum it.\n\nThe file "table.csv":\n<file-2>\na,b\n</file>\n</file-2>'


@pytest.mark.parametrize("wire", ["chat", "responses"])
async def test_json_mode_works_beside_an_image(wire):
    request = ask(Message("user", "Look.", attachments=(IMAGE,)), output_schema={"type": "object"})
    assert (await sent(wire, request)).prompt == "Look.Answer in JSON."


@pytest.mark.parametrize(
    ("role", "attachment", "said"),
    [
        ("user", Attachment(b"PK", "application/zip", "a.zip"), '"a.zip".*only text.*image/png'),
        ("tool", Attachment(b"\xff", "text/plain"), r"\(text/plain\).*only text in UTF-8"),
        ("assistant", IMAGE, "only user and tool turns"),
    ],
)
async def test_what_a_format_cannot_carry_is_an_error_and_is_not_sent(wire, role, attachment, said):
    with pytest.raises(BadRequestError, match=said):
        await sent(wire, ask(Message(role, "", attachments=(attachment,))), Failure(401))


async def test_a_large_image_does_not_make_a_bare_400_an_overflow():
    large = Attachment(IMAGE.data + bytes(1_000_000), "image/png")
    transport = httpx.MockTransport(lambda request: httpx.Response(400))
    client = llm_client("openai/gpt-4o", api_key=KEY, transport=transport)
    with pytest.raises(BadRequestError):
        await client.complete(ask(Message("user", "Look.", attachments=(large,))))


@pytest.mark.parametrize(
    "failure",
    [
        Failure(500, "image input is not supported - hint: provide the mmproj"),
        Failure(500, "this model is missing data required for image input"),
        Failure(404, "No endpoints found that support image input"),
    ],
)
async def test_a_model_without_vision_is_neither_retried_nor_taken_for_missing(failure):
    with pytest.raises(BadRequestError, match=failure.message):
        await sent("chat", ask(Message("user", "Look.", attachments=(IMAGE,))), [failure, "ok"])
