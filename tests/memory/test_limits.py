import math
import re

import pytest

from rlm.memory import limits, replies, tokens
from rlm.memory.settings import MemorySettings
from rlm.settings import load_settings


def limits_for(window=math.inf, observed=0, **settings):
    return limits.limits(MemorySettings(**settings), window, 2000, observed)


@pytest.mark.parametrize(
    ("observed", "threshold"), [(0, 70_000), (15_000, 55_000), (40_000, 30_000), (90_000, 30_000)]
)
def test_raw_messages_may_use_what_the_log_does_not(observed, threshold):
    found = limits_for(observed=observed)
    assert (found.threshold, found.block) == (threshold, threshold * 1.2)
    assert (found.buffer, found.retain, found.reserve, found.keep) == (6000, 6000, 16_384, 20_000)
    assert limits_for(observed=observed, adaptive=False).threshold == 30_000


@pytest.mark.parametrize("window", [4000, 8000, 32_000, 100_000])
def test_a_small_window_shrinks_every_limit_in_proportion(window):
    found = limits_for(window)
    shares = found.messages / 30e3, found.observations / 40e3, found.reserve / 16_384
    assert shares == pytest.approx([found.keep / 20e3] * 3, rel=0.01) and shares[0] < 1
    for observed in (0, found.observations // 2, found.observations, window // 2 - 1000):
        assert (
            2000 + observed + limits_for(window, observed).threshold + found.reserve <= window + 1
        )


def test_with_no_buffer_the_agent_waits_at_the_threshold():
    found = limits_for(buffer_tokens=False)
    assert (found.buffer, found.block) == (0, found.threshold)


@pytest.mark.parametrize(
    ("chunks", "raw", "count"),
    [([6000] * 5, 31_000, 4), ([6000] * 5, 34_000, 5), ([30_000], 30_500, 0), ([], 40_000, 0)],
)
def test_activation_stops_nearest_the_target_and_leaves_some_raw(chunks, raw, count):
    assert limits.chunks_to_activate(chunks, raw, retain=6000) == count


@pytest.mark.parametrize(
    ("sizes", "spared"),
    [([900, 600, 600], 1200), ([50, 9000], 9000), ([40_000, 50], 50), ([50, 40_000], 0), ([], 0)],
)
def test_the_newest_messages_are_spared_if_they_fit(sizes, spared):
    assert limits.spared(sizes, limits_for(32_000)) == spared


def test_each_part_of_a_log_fits_and_keeps_its_date():
    bullets = [f"- 09:15 fact {n}" for n in range(10, 100)]
    log = "\n".join(["Date: 2031-03-04", *bullets[:40], "Date: 2031-03-05", *bullets[40:]])
    parts = replies.parts_of(log, 300)
    assert [part[:16] for part in parts] == ["Date: 2031-03-04"] * 2 + ["Date: 2031-03-05"]
    assert re.findall("^- .*", "\n".join(parts), re.M) == bullets
    assert max(map(tokens.count, parts)) <= 300


def test_pis_spellings_are_accepted(project):
    config = "\ufeff[memory.compaction]\r\nreserveTokens = 100\r\nkeepRecentTokens = 50\r\n"
    (project / "config.toml").write_text(config)
    settings = load_settings(project, {}, trust=False).table("memory").read(MemorySettings)
    found = limits.limits(settings, math.inf, 0, 0)
    assert (found.reserve, found.keep) == (100, 50)


@pytest.mark.parametrize("text", ["plain words " * 500, "1,2;3" * 900, "漢字" * 900])
def test_a_cut_fits_its_bound(text):
    assert 90 <= tokens.count(tokens.head(text, 100)) <= 100
