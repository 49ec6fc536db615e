"""The page in a real browser. ONEDNN_OPS_REQUIRE_BROWSER=1 makes a missing one a failure."""

import os
import shutil

import numpy as np
import onnx
import pytest

from onednn_ops.base.formats import SCHEMES
from onednn_ops.precision import audit

NAMES = [
    "<script>window.hacked = 1</script>",
    "</script></title></td><img src=x onerror='window.hacked = 1'>",
    '" onmouseover="window.hacked = 1" $steps &amp; <!--',
    "plain",
]
QUIET = ["--disable-background-networking", "--disable-component-update", "--disable-quic"]


@pytest.fixture(scope="module")
def browser():
    missing = pytest.fail if os.environ.get("ONEDNN_OPS_REQUIRE_BROWSER") else pytest.skip
    programs = map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))
    path = next(filter(None, programs), None) or missing("no Chromium or Chrome is on PATH")
    try:
        from playwright.sync_api import sync_playwright
    except ImportError:
        missing("playwright is not installed")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path, args=QUIET)


def report_of(body, **options):
    model = onnx.parser.parse_model(f"""<ir_version: 9, opset_import: ["": 17]>
        g (float[n] x) => (float[n] y) <float big = {{300}}, float low = {{-3.4028234e38}}>
        {{ {body} }}""")
    for node, name in zip(model.graph.node, NAMES, strict=False):
        node.name = name
    return audit(model, {"x": np.linspace(0.1, 0.9, 50, dtype=np.float32)}, **options)


@pytest.fixture
def show(browser, tmp_path):
    tab, path, requests, faults = browser.new_page(), tmp_path / "audit.html", [], []
    tab.on("request", lambda request: requests.append(request.url))
    tab.on("console", lambda message: faults.append(message.text))
    tab.on("pageerror", lambda error: faults.append(error))

    def show(report):
        path.write_text(report.to_html(title=NAMES[1], notes=NAMES), "utf-8")
        tab.goto(path.as_uri())
        return tab

    yield show
    assert tab.evaluate("[window.hacked, document.scripts.length]") == [None, 1]
    assert (faults, requests) == ([], [path.as_uri()])
    tab.close()


def column(tab, number, table="steps"):
    return tab.locator(f"#{table} td:nth-child({number})").all_text_contents()


def test_names_stay_text_and_columns_sort(show):
    report = report_of("a = Sin(x)  b = Add(a, big)  c = Sub(b, big)  y = Exp(c)")
    tab = show(report)
    assert tab.title() == NAMES[1] and column(tab, 2) == [node.name for node in report.nodes]
    assert column(tab, 1, "modes") == ["fp32", "bf16-weights", "bf16"]
    assert tab.evaluate("document.querySelector('polyline').points.length") == 4
    for name, title in zip(NAMES, tab.locator("svg a title").all_text_contents(), strict=True):
        assert title.startswith(name)

    def click(heading):
        tab.locator("#steps").get_by_role("button", name=heading).click()

    click("#")
    assert column(tab, 2) == NAMES
    click("#")
    assert column(tab, 2) == NAMES[::-1]
    click("effect")
    effects = [*map(float, column(tab, 5))]
    assert effects == sorted(effects, reverse=True) and column(tab, 2)[0] == NAMES[1]
    click("op")
    assert column(tab, 3) == sorted(node.op for node in report.nodes)


def test_a_broken_model_in_light_and_dark(show):
    report = report_of("a = Max(x, low)  b = Add(a, big)  c = Sub(b, big)  y = Div(c, c)")
    tab = show(report)
    assert f"first NaN or infinity is at {report.nonfinite.name}" in tab.text_content("body")
    assert column(tab, 1, "saturated") == NAMES[:1] and tab.locator(".nonfinite").count() == 1
    backgrounds = set()
    for scheme in ("light", "dark"):
        tab.emulate_media(color_scheme=scheme)
        backgrounds.add(tab.evaluate("getComputedStyle(document.body).backgroundColor"))
    assert len(backgrounds) == 2


def test_the_decision_comes_first(show):
    tab = show(report_of("a = Sin(x)  b = Add(a, big)  c = Sub(b, big)  y = Exp(c)"))
    first, second = tab.inner_text("body").split("\n\n")[:2]
    assert first == f"Ship it in bf16 with these steps in fp32: {NAMES[1]}."
    assert "95% interval" in second and "from 50 examples" in second


def test_all_formats_share_one_plot_with_labels_that_do_not_overlap(show):
    tab = show(report_of("a = Sin(x)  y = Exp(a)", precision="all"))
    names = tab.locator("svg .name")
    assert tab.locator("svg").count() == 1 and tab.locator("svg circle").count() == 2 * len(SCHEMES)
    assert sorted(names.all_text_contents()) == sorted(column(tab, 1, "modes")) == sorted(SCHEMES)
    assert tab.locator("circle.emulated").count() == column(tab, 4, "modes").count("emulated") > 0
    tops = sorted(name.bounding_box()["y"] for name in names.all())
    assert np.diff(tops).min() >= names.first.bounding_box()["height"] - 1


def test_a_model_with_no_steps(show):
    assert show(report_of("y = Identity(x)")).text_content("#steps") == "None."
