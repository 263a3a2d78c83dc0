import io
import os

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from tqdm import tqdm

from compile_safe_log._ranks.capture import wire
from compile_safe_log._ranks.capture.lines import Lines


def kept(data):
    lines = Lines()
    return [
        *(text for at in range(len(data)) for text in lines.feed(data[at : at + 1])),
        *lines.finish(),
    ]


@pytest.mark.parametrize(
    ("data", "expected"),
    [
        ("é\r\n\n  two\nthree".encode(), ["é", "  two", "three"]),
        (b"\x1b[31mred\x1b[0m\n", ["red"]),
        (b"1%\r2%\r3%\r", ["3%"]),
        (b"at 10%\b\b\b20%\n", ["at 20%"]),
        (b"\xff\n", ["\\xff"]),
    ],
)
def test_a_line_is_kept_as_a_terminal_would_show_it(data, expected):
    assert kept(data) == expected


def test_stacked_bars_leave_their_end_and_the_messages_between_them():
    screen = io.StringIO()
    for epoch in tqdm(range(5), "epochs", file=screen, mininterval=0):
        for _ in tqdm(range(50), "steps", file=screen, mininterval=0, leave=False):
            pass
        tqdm.write(f"epoch {epoch}: 95% right", file=screen)
    lines = kept(screen.getvalue().encode())
    assert [line for line in lines if "|" not in line] == [
        f"epoch {n}: 95% right" for n in range(5)
    ]
    assert len(lines) <= 3 * 5 + 1 and "epochs: 100%" in lines[-1]


def test_memory_is_bounded_and_a_long_line_loses_nothing():
    lines = Lines()
    assert not any(lines.feed(b"\r" + b"#" * 1000) for _ in range(3000))
    assert len(lines.unfinished[0]) < 1_100_000
    pieces = Lines().feed(b"x" * 2_500_000 + b"\n")
    assert list(map(len, pieces)) == [1_000_000, 1_000_000, 500_000]


RAW = st.lists(st.sampled_from([b"\xff", b"\xffab", b"\n", b"r", b"x"])).map(b"".join)


@settings(max_examples=100)
@given(st.lists(st.tuples(RAW, RAW), max_size=4), st.integers(1, 9))
def test_raw_and_stored_text_come_apart_however_they_are_read(pairs, size):
    mark, (reader, writer) = wire.mark_of("abcdef"), os.pipe()
    for raw, stored in pairs:
        wire.write_marked(writer, mark, stored)
        os.write(writer, raw)
    os.close(writer)
    reads = iter(lambda: os.read(reader, size), b"")
    got = [piece for pieces in wire.split_marked(reads, mark) for piece in pieces]
    os.close(reader)
    assert b"".join(text for _, text in got) == b"".join(stored + raw for raw, stored in pairs)
    assert b"".join(text for kind, text in got if kind == wire.RAW) == b"".join(p[0] for p in pairs)
