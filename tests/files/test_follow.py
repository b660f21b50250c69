from pathlib import Path

from hypothesis import given
from hypothesis import strategies as st

from tunewell.files.follow import Tail


@given(st.lists(st.text("a\n\ré", max_size=6), max_size=8))
def test_each_line_comes_once_and_whole_however_it_was_written(writes):
    file = Path("log.txt")
    file.unlink(missing_ok=True)
    tail = Tail(file)
    lines = list(tail.new_lines())
    for text in writes:
        with file.open("ab") as stream:
            stream.write(text.encode())
        lines += tail.new_lines()
    assert all(line.endswith(b"\n") and line.count(b"\n") == 1 for line in lines)
    assert b"".join([*lines, *tail.new_lines(final=True)]) == "".join(writes).encode()


def test_it_starts_at_its_offset():
    Path("log.txt").write_text("old\nnew\n")
    assert list(Tail(Path("log.txt"), 4).new_lines()) == [b"new\n"]
