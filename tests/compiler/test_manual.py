import re
from pathlib import Path

from tfspeed.settings import REWRITES

ROOT = Path(__file__).parents[2]


def test_the_manual_lists_the_passes_in_their_order():
    table = (ROOT / "docs" / "rewrites.md").read_text().partition("## ")[0]
    assert tuple(re.findall(r"^\| `([a-z-]+)`", table, re.M)) == REWRITES


def test_every_refusal_code_is_in_the_manual():
    source = "".join(path.read_text() for path in (ROOT / "src").rglob("*.py"))
    manual = "".join(path.read_text() for path in (ROOT / "docs").glob("*.md"))
    codes = set(re.findall(r'Refusal\(\s*"([a-z-]+)"', source))
    assert len(codes) > 15
    assert {code for code in codes if f"`{code}`" not in manual} == set()
