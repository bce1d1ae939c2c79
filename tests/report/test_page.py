import html
import json
import math
import re
import runpy
import shutil
from pathlib import Path

import pytest
from support.reports import Said, everything

from tfspeed.report import page, plots
from tfspeed.report.blocks import Plot, Series
from tfspeed.report.entries import PipelineRecord
from tfspeed.report.record import Report

AWKWARD = '<img src=x>"$a$ {{ 1 }} &amp; 日本\x00\udcff' + "long" * 15
chromium = runpy.run_path(Path(__file__).parents[2] / "docs" / "screenshot.py")["chromium"]
needs_chromium = pytest.mark.skipif(not shutil.which("chromium"), reason="chromium is not on PATH")

# Headless Chromium has a least width, so each width gets a frame.
MEASURE = """<script>
function measure(frame) {
  const all = selector => [...frame.contentDocument.querySelectorAll(selector)];
  const style = element => frame.contentWindow.getComputedStyle(element);
  const shown = selector => all(selector).filter(element => element.getBoundingClientRect().width);
  const [card] = all("section"), [outside] = all("#outside td");
  return {
    overflow: Math.max(...all("html, section:not(:has(svg))").map(e => e.scrollWidth - e.clientWidth)),
    card: style(card).backgroundColor,
    inks: [...new Set([
      ...shown("section :is(h2, p, td, code, span)").map(e => style(e).color),
      ...shown("svg text").map(e => style(e).fill),
    ])],
    smallest: Math.min(...shown("svg text").map(e => parseFloat(style(e).fontSize) * e.getScreenCTM().a)),
    plots: shown("svg").length,
    foreign: all("img, script").length + frame.contentWindow.performance.getEntriesByType("resource").length,
    outside: outside ? all("#outside, #outside *, body").map(e => [...style(e)]
      .filter(name => !/size|height|origin|top|bottom/.test(name)).map(name => style(e)[name]).join()) : null,
  };
}
const iframes = () => [...document.querySelectorAll("iframe")];
onload = () => document.body.replaceChildren(JSON.stringify(iframes().map(measure)));
</script>"""


@pytest.fixture(scope="module")
def document():
    return page.document(everything(AWKWARD))


def measured(folder, pages, dark=False):
    frames = (f'<iframe width="{width}" srcdoc="{html.escape(source)}"></iframe>' for width, source in pages)
    (folder / "frames.html").write_text(f'<meta charset="utf-8">{MEASURE}{"".join(frames)}', encoding="utf-8")
    dumped = chromium(folder / "frames.html", "--dump-dom", dark=dark)
    return json.loads(html.unescape(re.search(r"<body>(.*)</body>", dumped, re.DOTALL)[1]))


def luminance(colour):
    channels = [int(number) / 255 for number in re.findall(r"\d+", colour)[:3]]
    linear = [c / 12.92 if c <= 0.04045 else ((c + 0.055) / 1.055) ** 2.4 for c in channels]
    return 0.05 + sum(weight * c for weight, c in zip((0.2126, 0.7152, 0.0722), linear, strict=True))


def test_the_parts_come_in_order(document):
    marks = ["<h1>Verdict", "<b>leak", "<b>eager", ">slower<", "batch_map + fuse", 'class="hot"', "<table"]
    marks += ["<h2>Resources", "What was tried", "not-faster", "unsafe"]
    assert [document.index(mark) for mark in marks] == sorted(document.index(mark) for mark in marks)
    assert document.count('class="hot"') == 1


def test_a_users_words_stay_text_and_the_page_stands_alone(document):
    assert "<img" not in document
    assert re.search(r'<text[^>]*>&lt;img src=x&gt;"\$a\$ {{ 1 }} &amp;amp; 日本\\x00\\udcff', document)
    assert not re.search(r"<script|https?:|@import|url\((?!#)", document)
    identities = re.findall(r' id="([^"]+)"', document)
    assert len(identities) == len(set(identities))
    assert set(re.findall(r'(?:url\(|href=")#(\w+)', document)) <= set(identities)


def test_without_listed_stages_the_descriptions_are_drawn_and_no_plot_is(monkeypatch):
    monkeypatch.setattr(plots, "subprocess", None)
    record = PipelineRecord("fit", "zip(a | map, b) | batch(2)", "a | batch(2)")
    drawn = page.fragment(Report((record,)))
    assert re.findall(r"<code>(.*?)</code>", drawn) == ["zip(a | map, b)", "batch(2)", "a", "batch(2)"]
    assert "<h1>The pipeline was rewritten.</h1>" in drawn
    assert "<h1>Nothing to report.</h1>" in page.document(Report())


def test_odd_plots_are_drawn_whatever_the_users_matplotlib_settings(tmp_path, monkeypatch):
    (tmp_path / "matplotlibrc").write_text("text.usetex: True\n")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("MPLBACKEND", "no-such-backend")
    diverged = Series("loss", ((0, 1), (1e-6, 2), (1e-2, math.inf), (1, math.nan)), labels=tuple("abcd"))
    odd = [Plot("", "", "", (diverged,), log_x=True), Plot("", "", "", (Series("", ()),), True, (0, 0))]
    drawings = plots.draw(odd)
    assert [drawing.failure for drawing in drawings] == ["", ""]
    assert re.findall(r">([a-d])</text>", drawings[0].narrow) == ["b"]


def test_a_broken_matplotlib_costs_only_the_plots(tmp_path, monkeypatch):
    (tmp_path / "matplotlib.py").write_text("raise ImportError('half installed')")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    drawn = page.document(Report(parts=(Said("Still here.", (Plot("", "", "", ()),)),)))
    assert "could not be drawn: ImportError: half installed" in drawn
    assert "Still here." in drawn


@needs_chromium
@pytest.mark.parametrize("dark", [False, True], ids=["light", "dark"])
def test_it_is_readable_in_a_narrow_and_a_wide_window(document, tmp_path, dark):
    for seen in measured(tmp_path, [(360, document), (700, document), (1200, document)], dark):
        assert (seen["overflow"], seen["foreign"], seen["plots"]) == (0, 0, 2)
        assert seen["smallest"] > 9
        card = luminance(seen["card"])
        assert (card < 0.2) is dark
        assert all(max(card / ink, ink / card) > 4.5 for ink in map(luminance, seen["inks"]))


@needs_chromium
def test_in_a_notebook_it_follows_the_theme_and_styles_nothing_else(tmp_path):
    notebook = """<!doctype html><body data-jp-theme-light="false"><div id="outside">
        <h1>a</h1><p class="note pill">b</p><table><tr><td>c</td></tr></table><svg><path/></svg></div>"""
    fragment = everything("x")._repr_html_()
    without, with_it = measured(tmp_path, [(900, notebook + "<section>"), (900, notebook + fragment)])
    assert with_it["outside"] == without["outside"]
    assert luminance(with_it["card"]) < 0.2
