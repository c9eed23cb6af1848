import math

import numpy
import pytest

from remote.resources import (
    GIB,
    MIB,
    UNIT,
    Resources,
    format_duration,
    format_size,
    parse_count,
    parse_duration,
    parse_size,
)


@pytest.mark.parametrize(
    ("given", "size"),
    [(350, 350 * MIB), (0.5, MIB // 2), ("350", 350 * MIB), ("8GiB", 8 * GIB), (" 8 g ", 8 * GIB), ("8GB", 8 * 10**9),
     ("1.5Ki", 1536), ("100b", 100), (numpy.int32(4096), 4 * GIB)],
)  # fmt: skip
def test_sizes(given, size):
    assert parse_size(given, "max_memory") == size


@pytest.mark.parametrize(
    ("given", "seconds"),
    [(1.5, 1.5), ("90", 90), ("90m", 5400), ("1h 30min", 5400), ("250ms", 0.25), ("2:00:00", 7200),
     ("1-12:00:00", 129_600), ("7d", 604_800), (math.inf, math.inf)],
)  # fmt: skip
def test_durations(given, seconds):
    assert parse_duration(given, "timeout") == seconds


def test_fractions_that_make_a_whole_fit_in_it_and_a_tiny_one_still_counts():
    assert all(parts * parse_count(1 / parts, "n_gpu") <= UNIT for parts in range(1, 200))
    assert [parse_count(count, "n_cpu") for count in (0, 1e-9, 0.29, 2)] == [0, 1, 2900, 2 * UNIT]


@pytest.mark.parametrize(
    ("parse", "given"),
    [
        *((parse_size, given) for given in (0, -1, "", "8 gigs", "-1G", math.inf, math.nan, True, None)),
        *((parse_duration, given) for given in (-1, "", "soon", "1:30", "5m!", "nan", "-5", None)),
        *((parse_count, given) for given in (-1, "2", math.inf, math.nan, True)),
    ],
    ids=lambda value: str(getattr(value, "__name__", value))[:20],
)
def test_a_bad_amount_is_refused_by_name(parse, given):
    with pytest.raises((ValueError, TypeError), match=r"^the_option "):
        parse(given, "the_option")


def test_amounts_in_words():
    assert str(Resources(cpu=2 * UNIT, gpu=UNIT // 2, memory=GIB)) == "2 CPUs, 0.5 GPU, 1 GiB of memory"
    assert [format_size(size) for size in (5, 1536, 8 * GIB)] == ["5 B", "1.5 KiB", "8 GiB"]
    assert [format_duration(seconds) for seconds in (0.25, 90, 300, 7200)] == ["0.2 s", "90 s", "5 min", "2 h"]
