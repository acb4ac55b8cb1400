"""Content parts: the text, images and files that a message or a tool's result is made of."""

import re
import zlib
from contextlib import suppress
from dataclasses import dataclass, field

from teamrunner.core.errors import TeamConfigError
from teamrunner.core.limits import checked_id
from teamrunner.core.text import fence, quote

MAX_ATTACHMENT_BYTES = 20_000_000

PDF = "application/pdf"
# The binary types that models read, each with the bytes that such a file starts with.
_SIGNATURES = {
    "image/png": rb"\x89PNG\r\n\x1a\n",
    "image/jpeg": rb"\xff\xd8\xff",
    "image/gif": rb"GIF8[79]a",
    "image/webp": rb"RIFF....WEBP",
    PDF: rb"%PDF-",
}
MODEL_MEDIA_TYPES = tuple(_SIGNATURES)
_TEXT_TYPE = r"text/.*|application/(.*\+)?(json|xml|yaml|toml)|image/svg\+xml"

# For an image or a PDF's page. The dearest known is gpt-4o-mini's largest image, at 48,169.
_MAX_PAGE_TOKENS = 50_000
# The most that a provider takes, which stands for a number that cannot be read.
_MAX_PDF_PAGES = 600


@dataclass(frozen=True, slots=True)
class Attachment:
    """An image or a file, for a model to read.

    Models read PNG, JPEG, GIF and WebP images, PDFs, and text of any kind in UTF-8. Sending
    another type to a model raises `BadRequestError`.

    Attributes:
        data: The content, of at most 20,000,000 bytes.
        media_type: Such as "image/png", "application/pdf" or "text/csv".
        name: A file name, of at most 200 characters.

    Raises:
        TeamConfigError: A field is malformed or too long, or the data is not of its type.
    """

    data: bytes = field(repr=False)
    media_type: str
    name: str = ""

    def __post_init__(self) -> None:
        if self.name != "":
            checked_id("an attachment's name", self.name)
        given = checked_id("an attachment's media_type", self.media_type)
        media_type = given.partition(";")[0].strip().lower()
        if not re.fullmatch(r"[\w.+-]+/[\w.+-]+", media_type, re.ASCII):
            raise TeamConfigError(f'media_type must be like "image/png", not {quote(given)}')
        object.__setattr__(self, "media_type", media_type)
        if not isinstance(self.data, bytes):
            raise TeamConfigError(f"{self} must hold bytes, not {type(self.data).__name__}")
        if len(self.data) > MAX_ATTACHMENT_BYTES:
            raise TeamConfigError(
                f"{self} has {len(self.data):,} bytes; the limit is {MAX_ATTACHMENT_BYTES:,}"
            )
        if media_type in _SIGNATURES and (found := media_type_of(self.data)) != media_type:
            raise TeamConfigError(f"{self} holds {found or 'data of another type'}")

    def __str__(self) -> str:
        return f"the attachment {quote(self.name) + ' ' if self.name else ''}({self.media_type})"


@dataclass(frozen=True, slots=True)
class StoredFile:
    """An attachment as a run's events name it. `blob` is its key in the run's store."""

    blob: str
    media_type: str
    name: str


Part = str | Attachment


def media_type_of(data: bytes) -> str | None:
    """Recognise an image or a PDF that models read by its first bytes."""
    return next((kind for kind, start in _SIGNATURES.items() if re.match(start, data, re.S)), None)


def is_text_type(media_type: str) -> bool:
    return bool(re.fullmatch(_TEXT_TYPE, media_type))


def as_part(attachment: Attachment) -> Part:
    """Turn a text file into text, which every model reads. Any other stays as it is."""
    if is_text_type(attachment.media_type):
        with suppress(UnicodeDecodeError):
            text = attachment.data.decode("utf-8-sig")
            return f"The file {quote(attachment.name or 'attachment')}:\n{fence('file', text)}"
    return attachment


def max_tokens(attachment: Attachment) -> int:
    """Return the most input tokens that a provider may bill for it. Budgets reserve this."""
    if isinstance(part := as_part(attachment), str):
        return len(part.encode())
    pages = (_pdf_pages(part.data) or _MAX_PDF_PAGES) if part.media_type == PDF else 1
    return pages * _MAX_PAGE_TOKENS


def _pdf_pages(data: bytes) -> int:
    """Count page objects, those in compressed object streams too. Return 0 if that fails."""
    texts, room = [data], MAX_ATTACHMENT_BYTES
    for header in re.finditer(rb"/ObjStm\b.{0,500}?stream\r?\n", data, re.S):
        end, stream = data.find(b"endstream", header.end()), zlib.decompressobj()
        try:
            texts.append(stream.decompress(data[header.end() : end], room))
        except zlib.error:
            return 0
        if end < 0 or not stream.eof or (room := room - (end - header.end()) - len(texts[-1])) < 1:
            return 0
    return sum(len(re.findall(rb"/Type\s*/Page\b", text)) for text in texts)
