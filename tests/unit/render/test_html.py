import shlex

import bs4

from lockstep._render.html import to_html
from unit.render.hostile_names import LABELS, NAMES


def test_html_is_self_contained_and_starts_with_the_verdict(report):
    page = bs4.BeautifulSoup(to_html(report), "html.parser")
    assert page.body.get_text().strip().startswith("The outputs differ")
    assert page.select("script, img, link, iframe, [src]") == []
    assert all(link["href"].startswith("#") for link in page.select("[href]"))
    assert all(name in page.get_text() for name in LABELS + NAMES)
    assert [bool(polygon["points"]) for polygon in page.select("polygon")] == [True, True]
    assert shlex.split(page.select("pre")[-1].get_text()) == report.command
