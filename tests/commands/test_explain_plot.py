"""`tilewright explain --plot`, and grids on the command line."""

import itertools
import sys
from types import SimpleNamespace

import pytest
from command_line import meta

import tilewright as tw
from tilewright.commands.cli import forecast as forecasting
from tilewright.commands.cli.forecast import forecast
from tilewright.planning.walk import deal_of, units_by_cta
from tilewright.spec.plan import Request

pytest.importorskip("matplotlib")


@pytest.fixture
def explain(request):
    run = request.getfixturevalue("tilewright")
    return lambda words: run(f"explain {words}{' --device h100' * ('--device' not in words)}")


@pytest.fixture
def plotted(explain, monkeypatch):
    """What the command would draw and print."""

    def run(words):
        found = SimpleNamespace()
        monkeypatch.setattr(forecasting, "draw_timeline", lambda bars, _, **text: vars(found).update(text, bars=bars))
        status, found.printed, found.notes = explain(f"{words} --plot a.png")
        assert (status, found.printed) == explain(words)[:2]
        assert status == 0
        return found

    return run


@pytest.mark.parametrize(
    ("words", "series"),
    [
        ("1024x1024x512 --batch 3 --sms 7 --schedule data_parallel", "whole tile"),
        ("1100x4096x4096 --schedule stream_k", "whole tile, head that is parked, tail that resumes"),
        ("256x512x16384 --schedule stream_k --sms 21", "part that is parked, tail, adding the parked parts"),
        ("1101x4097x4097 --schedule split_k", "repack kernel, whole tile, slice of K, reduce kernel"),
        ("2048x2048x512 --schedule dynamic --sms 5", "counter kernel, whole tile"),
        ("2048x2048x2048 --schedule 4x3x2 --device mi300x", "slice of K, reduce kernel"),
        ("100x512x512 --groups 64 --pass wgrad --schedule dynamic", "table kernel, whole tile, blank tile"),
        ("4000x513x512 --groups 8 --pass dgrad --schedule 2x2x1", "repack and table kernel, whole tile"),
    ],
)
def test_every_schedule_is_drawn(plotted, words, series):
    picture = plotted(words)
    assert {bar.series for bar in picture.bars} == set(series.split(", "))
    assert "prediction" in picture.title
    assert ("sample group sizes" in picture.title) == ("sample group sizes" in picture.notes) == ("--groups" in words)
    for earlier, later in itertools.pairwise(sorted(picture.bars)):
        assert earlier.row < later.row or earlier.end <= later.start
    assert f" on {1 + max(bar.row for bar in picture.bars)} CTAs" in picture.title
    if "--groups" not in words:
        assert f"predicted {max(bar.end for bar in picture.bars):.1f} us" in picture.printed


def test_parts_are_added_only_once_they_are_parked():
    plan = tw.explain(meta(256, 16384), meta(512, 16384).T, device="h100", schedule="stream_k", sms=23)
    deal = deal_of(plan, Request())
    bars = forecast(plan, Request(), deal)
    parked = {bar.row: bar.end for bar in bars if bar.series == "part that is parked"}
    ready = {bar.row: bar.end for bar in bars if bar.series == "tail"}
    starts = {bar.row: bar.start for bar in bars if bar.series == "adding the parked parts"}
    awaited = {cta: units[-1].awaited for cta, units in enumerate(units_by_cta(deal)) if units[-1].awaited}
    assert starts == {cta: max(ready[cta], *map(parked.get, others)) for cta, others in awaited.items()} != ready


def test_tickets_go_to_the_cta_that_is_free_first(plotted):
    bars = plotted("9000x256x256 --groups 9 --pass wgrad --schedule dynamic --sms 5").bars
    assert max(bar.start for bar in bars) <= min({bar.row: bar.end for bar in bars}.values())


@pytest.mark.parametrize("words", ["1024x1024x8192", "64x64x64 --backend torch", "64x64x64 --groups 2 --backend torch"])
def test_a_picture_does_not_pose_as_torchs_plan(plotted, words):
    picture = plotted(words)
    assert "plan: torch" in picture.printed
    assert "torch runs this product" in picture.title
    assert "torch runs this product" in picture.notes


def test_a_grid_is_written_like_a_shape(explain):
    plan = tw.explain(meta(2048, 512), meta(4096, 512).T, device="h100", schedule=tw.Grid(4, 8, 1))
    assert explain("2048x4096x512 --schedule 4x8x1") == (0, f"{plan}\n", "")


@pytest.mark.parametrize(
    ("words", "phrases"),
    [
        ("8x8x8 --plot a.txt", ["--plot 'a.txt'", ".png"]),
        ("8x8x8 --plot missing/a.png", ["--plot 'missing/a.png'", "create 'missing'"]),
        ("8x8x8 --plot a.png --device cpu --backend torch", ["--device h100"]),
        ("1000000000x1000000x64 --plot a.png", ["2**30"]),
        ("100000000x100000x64 --plot a.png", ["200,000", "smaller shape"]),
        ("100000x4096x4096 --groups 4096 --pass wgrad --plot a.png", ["200,000", "--groups"]),
        ("8x8x8 --schedule 4x8", ["--schedule '4x8'", "4x8x1"]),
        ("8x8x8 --schedule 4x0x1", ["--schedule '4x0x1'", "from 1"]),
        ("8x8x8 --schedule 4x8x1 --sms 8 --plot a.png", ["32 CTAs", "8 SMs"]),
    ],
)
def test_a_refusal_comes_before_any_output(explain, tmp_path, words, phrases):
    status, printed, error = explain(words)
    assert (status, printed, error.count("\n")) == (2, "", 1)
    assert all(phrase in error for phrase in phrases), error
    assert not any(tmp_path.iterdir())


def test_without_matplotlib_it_says_how_to_get_it(explain, monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    assert explain("8x8x8 --plot a.png") == (
        2,
        "",
        "error: --plot 'a.png' needs matplotlib; run `pip install matplotlib`\n",
    )


def test_a_picture_needs_no_triton(explain, tmp_path, monkeypatch):
    """That importing the commands needs none is tested with them."""
    for name in {"triton", *(name for name in sys.modules if name.startswith(("triton.", "tilewright.kernels")))}:
        monkeypatch.setitem(sys.modules, name, None)
    assert explain("512x512x512 --groups 4 --plot a.png")[0] == 0
    assert (tmp_path / "a.png").read_bytes().startswith(b"\x89PNG")
