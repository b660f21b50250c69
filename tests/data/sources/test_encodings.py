"""Text files give the same text in every encoding that people save them in."""

import gzip
from pathlib import Path

import pytest

from tunewell import Refused
from tunewell.data.sources.formats import SourceFile, text
from tunewell.importer.files import imported
from tunewell.job import loading

MIB = 2**20
# A name for each way of saving: the codec, and the byte-order mark in front.
UNICODE = {
    "utf-8": ("utf-8", ""),
    "utf-8 with mark": ("utf-8", "\ufeff"),
    "utf-16-le": ("utf-16-le", ""),
    "utf-16-be": ("utf-16-be", ""),
    "utf-16-le with mark": ("utf-16-le", "\ufeff"),
    "utf-16-be with mark": ("utf-16-be", "\ufeff"),
    "utf-32-le with mark": ("utf-32-le", "\ufeff"),
}
WESTERN = ["café", "ß", "Ärger à", "£5", "5 €", "it’s", "“so”", "a\xa0b", "½", "œuf", "Š", "CAFÉ” é é",
           '<meta charset="utf-8"> é.', '<meta charset="windows-1252"> é']  # fmt: skip
OTHERS = [
    "plain",
    "+AGE- ~{ab~}",
    "a\x1b[0m",
    '<meta charset="windows-1252">',
    "Ã©",
    "Привет",
    "日本語のテキスト",
    "😀",
]
LAYOUTS = ["text,label\r\n{},a\r\n", '{{"text": "{}"}}', "some {}", "a line\n" * 500 + "{}\nlast\n"]


def read(content):
    """The file's text, and the reader's notes."""
    Path("a.txt").write_bytes(content)
    source_file = SourceFile(Path("a.txt"), "a.txt")
    with text.open_text(source_file) as stream:
        return stream.read(), list(source_file.notes)


def encode(content, saving):
    codec, mark = UNICODE[saving]
    return (mark + content).encode(codec)


@pytest.mark.parametrize("saving", UNICODE)
def test_unicode_is_read_without_a_note(saving):
    for content in (layout.format(cell) for layout in LAYOUTS for cell in WESTERN + OTHERS):
        assert read(encode(content, saving)) == (content, [])


@pytest.mark.parametrize("cell", WESTERN)
def test_windows_1252_is_known_by_one_or_two_letters(cell):
    for content in (layout.format(cell) for layout in LAYOUTS):
        assert read(content.encode("cp1252")) == (
            content,
            ["a.txt: not UTF-8, so read as Windows-1252."],
        )


@pytest.mark.parametrize("content", ["", "a", "\n", "é", "ab\n", "%PDF- é\n"])
def test_a_tiny_file_is_read(content):
    assert read(content.encode()) == (content, [])


@pytest.mark.parametrize("codec", ["utf-8", "cp1252", "utf-16", "utf-16-le"])
@pytest.mark.parametrize("position", [MIB // 2 - 1, MIB - 2, MIB - 1, MIB, MIB + 3, 3 * MIB + 17])
def test_the_first_accent_may_come_anywhere_in_a_large_file(codec, position):
    content = ("a line\n" * MIB)[:position] + "€ é\nlast\n"
    is_same = read(content.encode(codec))[0] == content  # pytest would take long over the diff
    assert is_same


@pytest.mark.parametrize("saving", UNICODE)
@pytest.mark.parametrize("shift", range(4))
def test_a_large_file_may_have_a_wide_character_at_any_offset(saving, shift):
    content = "text\n" + "a" * shift + "😀😀 日本, ok\n" * 60_000
    is_same = read(encode(content, saving))[0] == content
    assert is_same


@pytest.mark.parametrize("codec", ["utf-8", "cp1252"])
@pytest.mark.parametrize("control", "\0\x1a\x1b\x1f")
def test_a_stray_control_character_does_not_matter(codec, control):
    content = "a line\n" * 20 + f"a{control}b café\n"
    assert read(content.encode(codec))[0] == content


def test_gzip_is_unpacked_first():
    assert read(gzip.compress("un café\n".encode("cp1252")))[0] == "un café\n"


@pytest.mark.parametrize(
    ("content", "line", "codec"),
    [
        ("text\néé\n".encode() + b"\xe9\n", 3, "utf-8"),
        (b"text\n\xe9\n" + "é ü\n".encode() * 99, 2, "utf-8"),
        ("é\n".encode() + b"a line\n" * 200_000 + b"\xe9\n", 200_002, "utf-8"),
        ("text\né\n".encode("utf-8-sig") + b"\xe9\n", 3, "utf-8"),
        (b"text\ncaf\xe9\nno \x81 letter\n", 3, "cp1252"),
        ("text\nab".encode("utf-16")[:-1], 2, "utf-16"),
    ],
    ids=["stray last", "stray first", "stray far on", "after a mark", "undefined", "cut off"],
)
def test_bytes_of_another_encoding_are_refused_by_line(content, line, codec):
    with pytest.raises(Refused, match=f"a.txt, line {line}: these bytes are not {codec} text"):
        read(content)


@pytest.mark.parametrize("codec", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_job_file_is_utf_8_or_utf_16(codec):
    Path("job.yaml").write_text("model: a/b\nname: café\ndata: {train: a.csv}\n", codec)
    assert loading.load(Path("job.yaml")).name == "café"


def test_a_job_file_in_another_encoding_is_refused():
    Path("job.yaml").write_text("name: café\n", "cp1252")
    with pytest.raises(Refused, match="is not UTF-8 or UTF-16 text"):
        loading.load(Path("job.yaml"))


@pytest.mark.parametrize("codec", ["utf-8", "utf-8-sig", "cp1252"])
def test_an_imported_script_may_have_accents_in_its_comments(codec):
    Path("a.sh").write_text("# café\r\nlmf train --model_name_or_path a/b\r\n", codec)
    assert imported(Path("a.sh"), None)["job"]["model"] == "a/b"
