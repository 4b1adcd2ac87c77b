"""Drawing bars on rows."""

import math
import sys

import numpy as np
import pytest

from tilewright.runtime.timeline import Bar, draw_timeline

BARS = [Bar(0, 0, 1, "first"), Bar(0, 1, 2, "first"), Bar(2, 0, 0, "instant")]


def draw(path, bars=BARS, text="text"):
    draw_timeline(bars, path, title=text, row_label=text, time_label=text)


@pytest.fixture
def matplotlib():
    return pytest.importorskip("matplotlib")


@pytest.mark.parametrize(("name", "magic"), [("a.PNG", b"\x89PNG"), ("a.svg", b"<?xml"), ("a.b.Pdf", b"%PDF")])
def test_the_suffix_picks_the_format_and_no_setting_changes(matplotlib, tmp_path, name, magic):
    settings, had_pyplot = matplotlib.rcParams.copy(), "matplotlib.pyplot" in sys.modules
    draw(str(tmp_path / name))
    assert (tmp_path / name).read_bytes().startswith(magic)
    assert dict.items(matplotlib.rcParams) == dict.items(settings)
    assert ("matplotlib.pyplot" in sys.modules) == had_pyplot


def test_text_is_shown_as_it_is(matplotlib, tmp_path):
    names = [f"_{index} $x^$" for index in range(12)]
    with matplotlib.rc_context({"svg.fonttype": "none"}):
        draw(tmp_path / "a.svg", [Bar(0, 0, 0, name) for name in names], text=r"$\oops$")
    picture = (tmp_path / "a.svg").read_text(encoding="utf-8")
    assert picture.count(r">$\oops$<") == 3
    assert all(f">{name}<" in picture for name in names)


def test_touching_bars_are_told_apart_and_an_instant_shows(matplotlib, tmp_path):
    from matplotlib.image import imread

    draw(tmp_path / "a.png", [*(Bar(0, at, at + 1, "long") for at in range(5)), Bar(1, 2, 2, "instant")])
    pixels = imread(tmp_path / "a.png")
    red, _, blue, _ = pixels[:, : pixels.shape[1] * 4 // 5].transpose(2, 0, 1)  # cut inside the fifth bar
    long, instant = blue - red > 0.2, red - blue > 0.2
    assert np.count_nonzero(np.diff(long[long.sum(1).argmax()])) == 2 * 4 + 1
    assert long.nonzero()[0].max() < instant.nonzero()[0].min()


def test_many_bars_are_rasterised(matplotlib, tmp_path):
    draw(tmp_path / "a.svg", [Bar(row, at, at + 1, "tile") for row in range(132) for at in range(200)])
    assert b"<image" in (tmp_path / "a.svg").read_bytes()


@pytest.mark.parametrize(
    ("path", "error", "message"),
    [
        (None, TypeError, "path=None is not a path; pass a str"),
        (b"a.png", TypeError, "path=b'a.png' is not a path"),
        ("a.jpg", ValueError, "path='a.jpg' .* .png, .svg, .pdf"),
        ("", ValueError, "path='' .* .png"),
        ("missing/a.png", ValueError, "path='missing/a.png' .* create 'missing'"),
        ("folder.png", ValueError, "path='folder.png' is a folder; name a file"),
        ("a.png", ImportError, "pip install matplotlib"),
    ],
)
def test_a_refusal_gives_the_cure_and_writes_nothing(tmp_path, monkeypatch, path, error, message):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    (tmp_path / "folder.png").mkdir()
    with pytest.raises(error, match=message):
        draw(path)
    assert [each.name for each in tmp_path.rglob("*")] == ["folder.png"]


@pytest.mark.parametrize("bars", [[], [Bar(-1, 0, 1, "")], [Bar(0, 2, 1, "")], [Bar(0, 0, math.nan, "")]])
def test_bars_that_cannot_be_drawn_are_refused(matplotlib, tmp_path, bars):
    with pytest.raises(ValueError, match=r"^bars "):
        draw(tmp_path / "a.png", bars)
    assert not any(tmp_path.iterdir())


@pytest.mark.parametrize("suffix", [".png", ".svg", ".pdf"])
def test_only_our_own_chart_is_replaced(tmp_path, suffix):
    figure = pytest.importorskip("matplotlib.figure").Figure()
    ours, theirs = tmp_path / f"ours{suffix}", tmp_path / f"theirs{suffix}"
    figure.suptitle("tilewright chart")
    figure.savefig(theirs, metadata={"Title": "tilewright chart"})
    before, labels = theirs.read_bytes(), {"title": "", "row_label": "", "time_label": ""}
    for end in (1, 2):
        draw_timeline([Bar(0, 0, end, "a")], ours, **labels)
    with pytest.raises(ValueError, match="not a chart that tilewright drew"):
        draw_timeline([Bar(0, 0, 1, "a")], theirs, **labels)
    assert theirs.read_bytes() == before
