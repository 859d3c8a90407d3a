"""Make the pictures in docs/images again, and measure the pages that docs/report.md lists.

python scripts/screenshots.py    (needs Playwright, and `chromium` on PATH)
"""

import io
import shutil
import statistics
import tempfile
import time
from pathlib import Path

from PIL import Image
from playwright.sync_api import Browser, Page, sync_playwright

import waferscale

IMAGES = Path(__file__).parent.parent / "docs" / "images"
DRAWN = "#viewport[aria-busy=false]"
LOADS = 3


def open_report(browser: Browser, result: waferscale.MapResult, path: Path) -> Page:
    result.save_html(path)
    page, seconds = browser.new_page(viewport={"width": 1440, "height": 900}), []
    for _ in range(LOADS):
        page.goto("about:blank")
        started = time.perf_counter()
        page.goto(path.as_uri())
        page.wait_for_selector(DRAWN)
        seconds.append(time.perf_counter() - started)
    size_mb = path.stat().st_size / 1e6
    print(f"{' '.join(result.command[1:])}: {size_mb:.2f} MB, drawn in {statistics.median(seconds):.1f} s")
    return page


def save(page: Page, name: str) -> None:
    page.evaluate("document.activeElement.blur()")
    page.mouse.move(0, 0)
    page.wait_for_selector(DRAWN)
    panel = page.locator(".explorer").bounding_box()
    assert panel
    picture = Image.open(io.BytesIO(page.screenshot(full_page=True)))
    picture.crop((0, 0, picture.width, round(panel["y"] + panel["height"]) + 9)).save(IMAGES / name, optimize=True)


def main() -> None:
    with sync_playwright() as playwright, tempfile.TemporaryDirectory() as folder:
        browser = playwright.chromium.launch(
            executable_path=shutil.which("chromium"), args=["--disable-background-networking"]
        )
        path = Path(folder, "page.html")

        llama = waferscale.map_model("llama-3.1-70b", wafers=4, program=True)
        page = open_report(browser, llama, path)
        reductions = [
            index
            for index, step in enumerate(llama.program or ())
            if step.operator == "layers.35.mlp" and step.kind == "reduce"
        ]
        page.uncheck("#follow")
        page.fill("#slider", str(reductions[0]))
        page.wait_for_selector(DRAWN)
        page.click("#viewport", position={"x": 330, "y": 160})
        page.evaluate("scrollTo(0, 0)")
        save(page, "report.png")

        page = open_report(browser, waferscale.run(), path)
        page.click("#hottest button")
        page.click("#zoom-all")
        page.evaluate("scrollTo(0, 0)")
        save(page, "links.png")

        open_report(browser, waferscale.map_model("deepseek-v3", wafers="auto"), path)
        rings = waferscale.map_model("llama-3.2-1b", phase="prefill", schedule="waferllm", region="720x720")
        open_report(browser, rings, path)


if __name__ == "__main__":
    main()
