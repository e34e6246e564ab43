"""Files as people save and label them."""

import base64
import codecs
import json

import pytest
from hypothesis import given, seed, settings
from hypothesis import strategies as st

from trio_agent import Agent, Attachment, Citation, Conversation, TextPart
from trio_agent.errors import UsageError
from trio_agent.models import BlockEnd, Finish, Text
from trio_agent.testing import Turn

from ..models.support import HELLO, Mock
from ..support import Rig, Streaming

TEXT = "name;price\r\ncafé “crème”;5€\r\n"
PNG, JPEG, PDF = b"\x89PNG\r\n\x1a\n", b"\xff\xd8\xff\xe0", b"%PDF-1.7\n"
GIF, WEBP = b"GIF89a\x01\0\x01\0", b"RIFF\n\0\0\0WEBPVP8 "

SAVED = [
    (TEXT.encode(), "Text/CSV"),
    (TEXT.encode(), " text/csv ; charset=US-ASCII"),
    (TEXT.encode("utf-8-sig"), "text/csv; charset=utf-8"),
    (codecs.BOM_UTF8 + TEXT.encode("utf-8-sig"), "text/csv"),
    (TEXT.encode("utf-16"), "text/csv"),
    (TEXT.encode("utf-16"), "text/csv; charset=windows-1252"),
    (codecs.BOM_UTF16_BE + TEXT.encode("utf-16-be"), "text/csv"),
    (TEXT.encode("utf-16-le"), "text/csv"),
    (TEXT.encode("utf-16-be"), "text/csv; charset=UTF-16"),
    (TEXT.encode("utf-32"), "text/csv"),
    (TEXT.encode("utf-32-be"), "text/csv"),
    (TEXT.encode("cp1252"), "text/csv; charset=windows-1252"),
    (TEXT.encode("cp1252"), 'text/csv;header=present;CHARSET="ISO-8859-1"'),
    (TEXT.encode("gb18030"), "text/csv; charset=gb18030"),
]


@pytest.mark.parametrize(("data", "label"), SAVED)
def test_text_in_any_encoding_that_can_be_told_becomes_utf_8(data, label):
    assert Attachment(data, label) == Attachment(TEXT.encode(), "text/csv")


@seed(0)
@settings(max_examples=100, deadline=None, database=None)
@given(st.text(), st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "utf-32"]))
def test_any_text_comes_through(text, encoding):
    text = "Notes: " + text.replace("\0", "")
    assert Attachment(text.encode(encoding), "text/plain").data == text.encode()


@pytest.mark.parametrize(
    "label",
    ["application/json", "application/ld+json", "image/svg+xml", "application/octet-stream"],
)
def test_text_under_another_name(label):
    assert Attachment(TEXT.encode("utf-16"), label) == Attachment(TEXT.encode(), "text/plain")


def test_an_encoding_that_the_file_declares_and_a_file_cut_inside_a_character():
    xml = '<?xml version="1.0" encoding="ISO-8859-1"?><a>café 5€</a>'
    assert Attachment(xml.encode("cp1252"), "application/xml").data.decode() == xml
    assert Attachment(("é" * 9).encode()[:-1], "text/plain").data.decode() == "é" * 8 + "\ufffd"


@pytest.mark.parametrize(
    ("data", "label", "cause"),
    [
        (
            TEXT.encode("cp1252"),
            "text/csv",
            r"a\.csv is not UTF-8 \(byte 0xe9 at offset 15.*charset=",
        ),
        ("café".encode("cp1252"), "text/csv; charset=utf-8", "not UTF-8"),
        ("日本語のテキスト".encode("shift_jis"), "text/csv", "cannot be told"),
        ("Привет, мир".encode("utf-16-le"), "text/csv", "cannot be told"),
        ('open(encoding="cp437")  # café'.encode("cp1252"), "text/csv", "cannot be told"),
        (b"a", "text/csv; charset=klingon", "'klingon', which is unknown"),
        (b"a", "text/csv; charset=base64", "unknown"),
        (TEXT.encode("utf-16")[:-1], "text/csv", "not in the encoding utf-16-le"),
        (codecs.BOM_UTF8, "text/csv", "a.csv is empty"),
        (b"PK\x03\x04\0", "application/vnd.ms-excel", "models take"),
        (b"BM", "image/bmp", "not 'image/bmp'"),
    ],
)
def test_what_cannot_be_told_is_refused_with_its_cause(data, label, cause):
    with pytest.raises(UsageError, match=cause):
        Attachment(data, label, name="a.csv")


@pytest.mark.parametrize(
    "label", ["image/png", "image/jpg", "application/octet-stream", "text/plain"]
)
def test_content_outranks_the_label(label):
    kinds = [Attachment(data, label).media_type for data in (PNG, JPEG, GIF, WEBP, PDF)]
    assert kinds == ["image/png", "image/jpeg", "image/gif", "image/webp", "application/pdf"]
    assert Attachment(b"GIF89a is a format.", "text/plain").media_type == "text/plain"


@pytest.mark.parametrize(
    ("name", "data", "media_type"),
    [
        ("photo.png", JPEG, "image/jpeg"),
        ("scan", PDF, "application/pdf"),
        ("PAGE.HTML", TEXT.encode("utf-16"), "text/html"),
        ("Makefile", TEXT.encode(), "text/plain"),
        ("data.json", TEXT.encode("utf-8-sig"), "text/plain"),
    ],
)
def test_from_path(name, data, media_type, tmp_path):
    (tmp_path / name).write_bytes(data)
    expected = TEXT.encode() if media_type.startswith("text/") else data
    for path in (tmp_path / name, str(tmp_path / name)):
        assert Attachment.from_path(path) == Attachment(expected, media_type, name=name)


def test_from_path_names_what_is_wrong(tmp_path):
    (csv := tmp_path / "a.csv").write_bytes(TEXT.encode("cp1252"))
    (docx := tmp_path / "a.docx").write_bytes(b"PK\x03\x04\0")
    for path, cause in [(csv, "a.csv is not UTF-8"), (docx, "a.docx"), (3, "not int")]:
        with pytest.raises(UsageError, match=cause):
            Attachment.from_path(path)
    with pytest.raises(FileNotFoundError):
        Attachment.from_path(tmp_path / "missing.txt")
    assert Attachment.from_path(csv, media_type="text/csv; charset=cp1252").data == TEXT.encode()


@pytest.mark.parametrize(
    ("data", "label", "sent"),
    [
        (TEXT.encode("utf-16"), "text/csv", "café “crème”"),
        (TEXT.encode("cp1252"), "text/csv; charset=windows-1252", "café “crème”"),
        (TEXT.encode("cp1252"), "text/csv", "caf\ufffd"),
        (JPEG, "image/png", "data:image/jpeg"),
    ],
)
async def test_what_format_1_stored_opens_whole_and_is_sent_as_well_as_can_be(data, label, sent):
    await Rig(Turn()).agent.run([Attachment(b"?", "text/x")], conversation := Conversation())
    stored = conversation.to_json().replace("Pw==", base64.b64encode(data).decode())
    loaded = Conversation.from_json(stored.replace("text/x", label))
    assert loaded.messages[0].parts[0].data == data
    await Agent((mock := Mock(HELLO)).model).run("And?", loaded)
    assert sent in json.dumps(mock.body, ensure_ascii=False)


async def test_citations_can_be_read_also_after_a_reload():
    cited = [{"url": "https://a.example/", "title": "A", "cited_text": "q"}, {"filename": "b.pdf"}]
    model = Streaming(lambda emit: emit(Text("Rain."), BlockEnd({"citations": cited}), Finish()))
    await Agent(model).run("hi", conversation := Conversation())
    [part] = Conversation.from_json(conversation.to_json()).messages[-1].parts
    assert part.citations == (Citation("https://a.example/", "A", "q"), Citation(title="b.pdf"))
    assert (
        TextPart("a").citations == TextPart("a", provider_data={"citations": [7]}).citations == ()
    )


@pytest.mark.parametrize(
    ("answer", "text"), [(['{"value": 2}'], '{"value": 2}'), ([], "One.\n\nTwo.")]
)
async def test_commentary_is_not_the_answer(answer, text):
    aside = BlockEnd({"phase": "commentary"})
    chunks = [Text("One."), aside, Text("Two."), aside, *map(Text, answer), Finish()]
    agent = Agent(Streaming(lambda emit: emit(*chunks)))
    result = await agent.run("hi", output=int if answer else None)
    assert (result.text, result.output) == (text, 2 if answer else None)
