"""The browsers, and the results that several of the report's test files show."""

import pytest
from browser import ChromiumReport, FirefoxReport, chromium, firefox

import waferscale


@pytest.fixture(scope="module")
def chromium_browser():
    with chromium() as opened:
        yield opened


@pytest.fixture(scope="module")
def firefox_browser():
    with firefox() as opened:
        yield opened


@pytest.fixture
def show(request, tmp_path):
    """Opens a result's report, in Chromium unless the test is parametrized with "firefox"."""
    name, opened = getattr(request, "param", "chromium"), []
    browser, kind = request.getfixturevalue(f"{name}_browser"), FirefoxReport if name == "firefox" else ChromiumReport

    def open_report(result, **options):
        path = tmp_path / f"{len(opened)}.html"
        if isinstance(result, str):
            path.write_text(result, encoding="utf-8")
        else:
            result.save_html(path)
        opened.append(kind(browser, path, **options))
        return opened[-1]

    yield open_report
    for report in opened:
        report.close()


@pytest.fixture(scope="session")
def toy():
    return waferscale.map_model("toy", hw="teach", layers_per_stage=1, program=True)


@pytest.fixture(scope="session")
def llama():
    return waferscale.map_model("llama-3.1-70b", wafers=4, batch=8, program=True)


@pytest.fixture(scope="session")
def comparison():
    return waferscale.compare("toy", hw="wse3,h100,b200", mesh="16x16")
