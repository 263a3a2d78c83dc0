import itertools
import logging
import os
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from compile_safe_log._settings import ranks
from compile_safe_log._settings.values import SettingError

EVERYONE = list(range(16))


def listed(value):
    parsed = ranks.parse_ranks("ranks", value)
    return [rank for rank in EVERYONE if parsed.includes(rank, rank % 8, 16)]


@pytest.mark.parametrize(
    ("value", "expected"),
    [
        ("0", [0]),
        (3, [3]),
        ("0,3,8-10", [0, 3, 8, 9, 10]),
        (" 0, 3; 8 - 10, ", [0, 3, 8, 9, 10]),
        ("0 3 8\u201310", [0, 3, 8, 9, 10]),
        ("8..10", [8, 9, 10]),
        ("'0,3'\r", [0, 3]),
        ("[0, 3]", [0, 3]),
        ("['0', 'local:1']", [0, 1, 9]),
        ("rank0, Rank 3", [0, 3]),
        ("-1", [15]),
        ("0 -2", [0, 14]),
        ("local:0", [0, 8]),
        ("LOCAL: 0-1", [0, 1, 8, 9]),
        ("local:0,3", [0, 3, 8]),
        ([0, "3", -1], [0, 3, 15]),
        (range(2), [0, 1]),
        (range(10**8), EVERYONE),
        ("", EVERYONE),
        ("All", EVERYONE),
        ([], EVERYONE),
        ("None", []),
        ("0-999999999", EVERYONE),
    ],
)
def test_rank_lists_as_people_type_them(value, expected):
    assert listed(value) == expected


@pytest.mark.parametrize(
    ("value", "cause"),
    [
        ("0,x", "'x' is neither a rank nor a range"),
        ("1.5", "'1.5' is neither"),
        ("8-", "'8-' is neither"),
        ("5-2", "runs backwards"),
        ("local:-1", "cannot count from the end"),
        ("none,3", "cannot be combined"),
        (True, "not a whole number"),
        ([0.5], "not a whole number"),
    ],
)
def test_a_bad_rank_list_is_refused_with_its_cause(value, cause):
    with pytest.raises(SettingError, match=cause):
        ranks.parse_ranks("console_ranks", value)


@pytest.mark.parametrize(
    "value",
    [range(10**11), range(0, 10**11, 2), itertools.count(), "1," * 10**6, [0] * 100_001],
    ids=["range", "steps", "endless", "text", "list"],
)
def test_a_rank_list_past_the_limit_gets_a_short_refusal(value):
    with pytest.raises(SettingError, match=r"100,000 items|nine digits") as refusal:
        ranks.parse_ranks("console_ranks", value)
    assert len(str(refusal.value)) < 300


@pytest.mark.parametrize("url", ["s3://bucket", Path("gs://bucket/logs"), " HDFS://a/b"])
def test_a_url_is_no_folder(url):
    with pytest.raises(SettingError, match=r"log_dir=.* is a URL"):
        ranks.resolve(log_dir=url)


@given(st.sampled_from(sorted(ranks.OPTIONS)), st.text() | st.text("0123456789-,:.eklocm "))
def test_any_text_is_either_read_or_refused(name, text):
    try:
        ranks.OPTIONS[name].parse("the_name", text)
    except SettingError as error:
        assert "the_name" in str(error)


def test_an_unknown_number_lets_records_through():
    assert ranks.parse_ranks("ranks", "3").includes(None, 0, 8)
    assert ranks.parse_ranks("ranks", "-1").includes(0, 0, None)
    assert ranks.parse_ranks("ranks", "local:1").includes(0, None, 8)
    assert not ranks.parse_ranks("ranks", "none").includes(None, None, None)


def test_a_later_node_of_lightning_is_not_taken_for_rank_0():
    assert not ranks.parse_ranks("ranks", "0").includes(None, 0, 8)
    assert ranks.parse_ranks("ranks", "0").includes(None, None, None)


@pytest.mark.parametrize(
    ("name", "text", "expected"),
    [
        ("level", " warn\r", logging.WARNING),
        ("level", "logging.DEBUG", logging.DEBUG),
        ("level", "25", 25),
        ("level", "", logging.INFO),
        ("format", '"JSON"', "json"),
        ("max_bytes", "100MB", 100_000_000),
        ("max_bytes", "1.5 KiB", 1536),
        ("max_bytes", "1,000,000", 1_000_000),
        ("flight_recorder", "5k", 5000),
        ("flight_recorder", "1", 2000),
        ("flight_recorder", "off", 0),
        ("errors_from_all_ranks", "No", False),
        ("errors_from_all_ranks", "", True),
        ("capture_output", "Yes", True),
        ("all_ranks_level", "none", None),
        ("all_ranks_loggers", "['a.b', 'C']", ("a.b", "C")),
        ("log_dir", "~/logs", os.path.expanduser("~/logs")),
    ],
)
def test_variables_as_people_type_them(name, text, expected):
    os.environ[ranks.OPTIONS[name].variable] = text
    assert ranks.resolve_one(name) == expected


def test_an_argument_wins_over_its_variable_and_an_empty_variable_lists_every_rank():
    os.environ["COMPILE_SAFE_LOG_CONSOLE_RANKS"] = ""
    assert ranks.resolve().console_ranks.everyone
    assert str(ranks.resolve(console_ranks=0).console_ranks) == "0"


def test_a_bad_variable_is_named():
    os.environ["COMPILE_SAFE_LOG_LEVEL"] = "loud"
    with pytest.raises(SettingError, match="COMPILE_SAFE_LOG_LEVEL='loud' is not a logging level"):
        ranks.describe()


def test_describe_says_where_each_value_came_from():
    os.environ["COMPILE_SAFE_LOG_FILE_RANKS"] = "0, 2 - 3"
    assert ("COMPILE_SAFE_LOG_FILE_RANKS", "0,2-3", "environment") in ranks.describe()
    assert ("COMPILE_SAFE_LOG_LEVEL", "INFO", "default") in ranks.describe()
