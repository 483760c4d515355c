"""The map as its reader uses it, in headless Chromium: `make test-browser`."""

import io
import os
import shutil

import numpy as np
import pytest
import shapely
from PIL import Image
from playwright.sync_api import expect, sync_playwright

from openstl_llmdiff.products import write_map

pytestmark = pytest.mark.browser
TEN_TO_TWENTY = (255, 225, 77)
HOSTILE = "</script><script>document.title='taken'</script><img src=x>"
PHONE = {"viewport": {"width": 360, "height": 640}, "has_touch": True, "is_mobile": True}


@pytest.fixture(scope="module")
def browser():
    chromium = os.environ.get("CHROMIUM") or shutil.which("chromium")
    assert chromium, "Install Chromium, or give its path in CHROMIUM."
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium, args=["--disable-gpu", "--disable-quic"])


@pytest.fixture
def open_map(browser, tmp_path):
    """Writes a map and opens it. Afterwards it must have asked for nothing, and raised no error."""
    path, requests, errors, contexts = tmp_path / "map.html", [], [], []

    def write_and_open(ensemble, screen=None, **options):
        write_map(ensemble, path, **options)
        contexts.append(
            browser.new_context(offline=True, **screen or {"viewport": {"width": 900, "height": 600}})
        )
        page = contexts[-1].new_page()
        page.on("request", lambda request: requests.append(request.url))
        page.on("pageerror", lambda error: errors.append(error))
        page.on("console", lambda message: errors.append(message.text))
        page.goto(path.as_uri())
        return settled(page)

    yield write_and_open
    for context in contexts:
        context.close()
    assert errors == [] and {url for url in requests if not url.startswith("blob:")} == {path.as_uri()}


@pytest.fixture
def forecast(make_forecast):
    """Four columns: no coverage, dry in unseen air, dry, and 6 or 18 mm/h in two members."""
    rates = np.zeros((2, 3, 4, 4))
    rates[..., 1:, 0] = np.nan
    rates[0, ..., 3], rates[1, ..., 3] = 6, 18
    unseen = np.zeros((3, 4, 4), bool)
    unseen[..., 1] = True
    return make_forecast(rates, unseen=unseen, motion=[0, 0], warnings=(HOSTILE,))


def settled(page):
    expect(page.locator("body")).to_have_attribute("aria-busy", "false")
    return page


def picture(page):
    """The canvas (H, W, 3), and where its corner is on the page."""
    box = page.locator("#map").bounding_box()
    image = Image.open(io.BytesIO(settled(page).screenshot(clip=box))).convert("RGB")
    return np.asarray(image), np.array([box["x"], box["y"]])


def yellow(page):
    """The (x, y) on the page of each pixel of 10 to 20 mm/h."""
    pixels, corner = picture(page)
    return np.argwhere((pixels == TEN_TO_TWENTY).all(axis=-1))[:, ::-1] + corner + 0.5


def column_centre(page, column):
    box = page.locator("#map").bounding_box()
    side = min(box["width"], box["height"]) / 4
    return box["x"] + box["width"] / 2 + (column - 1.5) * side, box["y"] + box["height"] / 2


def read_at(page, x, y):
    settled(page).mouse.move(x, y)
    return page.locator("#readout").inner_text().splitlines()


def test_a_marker_is_drawn_read_and_clicked_where_it_lies(marked, open_map):
    members, lon, lat = marked
    page = open_map(members, places={"Here": shapely.Point(lon, lat)})
    pixels = yellow(page)
    centre = (pixels.min(axis=0) + pixels.max(axis=0)) / 2
    value, position = read_at(page, *centre)
    north, east = (float(part[:-3]) * (1 if part[-1] in "NE" else -1) for part in position.split(", "))
    assert value == "12 to 14 mm/h" and (east, north) == pytest.approx((lon, lat), abs=0.002)
    page.mouse.click(*centre)
    expect(page.locator("#place-name")).to_have_text("Here")
    expect(page.locator("#place table")).to_contain_text("12\N{EN DASH}12")


def test_each_layer_has_its_values_and_units(forecast, open_map):
    page = open_map(forecast, accumulate=[20], accumulation_thresholds=[5])
    assert read_at(page, *column_centre(page, 3))[0] == "6 to 7 mm/h"
    expect(page.locator("#clock")).to_have_text("12:30 UTC observed")
    for label, value, units in [
        ("Chance of 10 mm/h or more", "50%", "(%)"),
        ("Ensemble mean", "12 to 14 mm/h", "(mm/h)"),
        ("One member", "6 to 7 mm/h", "(mm/h)"),
        ("20 min: Chance of 5 mm or more", "50%", "(%)"),
        ("20 min: Ensemble mean", "4 to 4.5 mm", "(mm)"),
    ]:
        page.select_option("#layer", label=label)
        assert read_at(page, *column_centre(page, 3))[0] == value
        expect(page.locator("#legend-title")).to_contain_text(units)
    expect(page.locator("#valid")).to_have_text("12:30 to 12:50 UTC")
    page.press("#time", "End")
    expect(page.locator("#lead")).to_contain_text("no total")


def test_no_coverage_and_unseen_air_look_and_read_unlike_dry(forecast, open_map):
    page = open_map(forecast)
    page.press("#time", "ArrowRight")
    pixels, corner = picture(page)
    centres = [np.array(column_centre(page, column)) for column in range(3)]
    blind, unseen, dry = (pixels[y : y + 16, x : x + 16].mean(-1) for x, y in (centres - corner).astype(int))
    assert blind.mean() < dry.mean() - 30 and unseen.std() > dry.std() + 5
    values = [read_at(page, *centre)[0] for centre in centres]
    assert values == ["No radar coverage", "Under 0.1 mm/h, unseen air", "Under 0.1 mm/h"]


def test_the_keyboard_plays_zooms_pans_and_reads(forecast, open_map):
    page = open_map(forecast)
    page.press("#map", " ")
    expect(page.locator("#clock")).to_have_text("13:00 UTC forecast, +30 min")
    page.press("#play", "Enter")
    expect(page.locator("#play")).to_have_attribute("aria-label", "Play")
    page.press("#time", "End")
    whole = yellow(page)
    for key in "+", *["ArrowRight"] * 4:
        page.press("#map", key)
    expect(page.locator("#readout")).to_contain_text("12 to 14 mm/h")
    assert np.ptp(yellow(page)[:, 0]) == pytest.approx(1.5 * np.ptp(whole[:, 0]), abs=3)


def test_the_mouse_drags_and_zooms_about_its_pointer(forecast, open_map):
    page = open_map(forecast)
    page.press("#time", "End")
    x, y = column_centre(page, 3)
    before = read_at(page, x, y)
    page.mouse.wheel(0, -240)
    page.mouse.down()
    page.mouse.move(x - 100, y)
    page.mouse.up()
    assert read_at(page, x - 100, y) == before
    assert yellow(page)[:, 0].mean() == pytest.approx(x - 100, abs=5)


def test_on_a_phone_all_fits_and_names_stay_text(forecast, open_map):
    places = {HOSTILE: shapely.box(25, 61, 26, 62), "Far": shapely.Point(0, 0)}
    page = open_map(forecast, PHONE, places=places, accumulate=[30])
    page.touchscreen.tap(*column_centre(page, 3))
    expect(page.locator("#place-name")).to_have_text(HOSTILE)
    expect(page.locator("#place")).to_contain_text("of the area that radar covers")
    expect(page.locator("#warnings")).to_have_text(HOSTILE)
    assert page.title() == "Radar nowcast 2024-06-01 12:30 UTC" and page.locator("img").count() == 0
    for name in "#layer", "#places", "#about-button", "#map", "#play", "#time", "#bar":
        expect(page.locator(name)).to_be_in_viewport(ratio=0.99)
    page.select_option("#places", label="Far")
    expect(page.locator("#place")).to_contain_text("outside radar coverage")


def test_a_grid_without_projection_or_dates_gets_a_plain_map(make_forecast, make_grid, open_map):
    grid = make_grid(np.arange(4.0), np.arange(4.0))
    page = open_map(make_forecast(np.ones((1, 1, 4, 4)), grid=grid, issue_time=None))
    page.press("#time", "End")
    assert read_at(page, *column_centre(page, 2))[1].startswith("column 2, row")
    expect(page.locator("#clock")).to_have_text("+10 min forecast")
