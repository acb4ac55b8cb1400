"""Attachments: what they accept, and how many tokens a budget reserves for them."""

import zlib

import pytest

from teamrunner.core.content import MAX_ATTACHMENT_BYTES, Attachment, max_tokens
from teamrunner.core.errors import TeamConfigError

PNG = b"\x89PNG\r\n\x1a\n"
PAGES = b"<</Type/Pages>>" + b"<</Type /Page>>" * 3


def pdf(body):
    return Attachment(b"%PDF-1.7\n" + body, "application/pdf")


def object_stream(data):
    return b"<</Type/ObjStm/Filter/FlateDecode>>\nstream\n" + data + b"\nendstream\n"


@pytest.mark.parametrize(
    ("fields", "said"),
    [
        (("text", "text/plain"), "must hold bytes, not str"),
        ((b"", "png"), 'must be like "image/png", not "png"'),
        ((b"", None), "media_type must be text"),
        ((b"", "text/plain", "a\nb"), "one printable line"),
        ((PNG, "image/jpeg", "a.jpg"), r'"a.jpg" \(image/jpeg\) holds image/png'),
        ((b"", "application/pdf"), "holds data of another type"),
    ],
)
def test_a_malformed_attachment_is_refused(fields, said):
    with pytest.raises(TeamConfigError, match=said):
        Attachment(*fields)


def test_an_attachment_has_a_limit_of_size():
    Attachment(bytes(MAX_ATTACHMENT_BYTES), "application/zip")
    with pytest.raises(TeamConfigError, match="20,000,001 bytes; the limit is 20,000,000"):
        Attachment(bytes(MAX_ATTACHMENT_BYTES + 1), "application/zip")


def test_a_media_type_loses_its_case_and_parameters():
    assert Attachment(b"", "Text/CSV; charset=utf-8").media_type == "text/csv"


def test_a_tiny_image_reserves_as_much_as_the_dearest_can_cost():
    assert max_tokens(Attachment(PNG, "image/png")) >= 2_833 + 8 * 5_667


def test_a_text_file_reserves_a_token_for_each_byte():
    assert 3_000 < max_tokens(Attachment("語".encode() * 1_000, "text/plain")) < 3_100


def test_a_pdf_reserves_an_image_for_each_page_even_if_compressed():
    image = max_tokens(Attachment(PNG, "image/png"))
    assert max_tokens(pdf(PAGES)) == 3 * image
    assert max_tokens(pdf(PAGES + object_stream(zlib.compress(PAGES)))) == 6 * image


@pytest.mark.parametrize("stream", [b"encrypted", zlib.compress(PAGES)[:-8]])
def test_a_pdf_whose_pages_cannot_be_counted_reserves_the_most_that_a_provider_takes(stream):
    image = max_tokens(Attachment(PNG, "image/png"))
    assert max_tokens(pdf(PAGES + object_stream(stream))) == 600 * image
