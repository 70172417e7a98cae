"""Opens the pages of `oarlock inspect --html` in headless Chromium, and uses them with the mouse."""

import json
import re
import shutil
import sys
import tempfile
import threading
from collections.abc import Iterator
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path
from typing import Any

from playwright.sync_api import FloatRect, Locator, Page, sync_playwright

from shared.common import oarlock

MARKUP = ["<script>document.title = 'run'</script>", "</script><img src=x>", "<!-- <script>", "&amp; \"' ${x}"]

# Moves the pointer over a grid on a chart, and gives each tooltip once.
SWEEP = """chart => {
  const [{ left, top, width, height }, seen] = [chart.getBoundingClientRect(), new Set()];
  for (let y = 19; y < height; y += 38) for (let x = 0; x < width; x += 6) {
    chart.dispatchEvent(new PointerEvent("pointermove", { clientX: left + x, clientY: top + y }));
    const tooltip = document.getElementById("tooltip");
    if (!tooltip.hidden) seen.add([...tooltip.children].map((line) => line.textContent).join("\\n"));
  }
  return [...seen].join("\\n");
}"""

BRANCHES = """input %x: f32[128, 128]
%a = matmul %x, %x  @"left"(MatMul)
%b = tanh %a  @"left/tanh"(Tanh)
%c = exp %x  @"right"(Exp)
%d = matmul %b, %c  @"head/join"(MatMul)
%e = tanh %d  @"head/tanh"(Tanh)
%y = softmax %e axis=1  @"last"(Softmax)
output %y"""

CHAIN = """input %x: f32[?, 64, 128]
%a = softmax %x axis=2  @"first"(Softmax)
%b = softmax %a axis=1  @"second"(Softmax)
%c = softmax %b axis=2  @"third"(Softmax)
%y = softmax %c axis=1  @"fourth"(Softmax)
output %y"""

LOOP = """input %x: f32[64, 64]
%yes = constant bool[] true
%trips = constant i64[] 3
%y = loop %trips, %yes, %x (%trip: i64[], %going: bool[], %carried: f32[64, 64]) {
  %a = matmul %carried, %x  @"body"(MatMul)
  %next = softmax %a axis=1  @"body/softmax"(Softmax)
  yield %going, %next
}
%z = matmul %y, %x  @"after"(MatMul)
output %z"""


class Report:
    """One page, with what `inspect --json` says of the same plan."""

    def __init__(self, page: Page, program: str, *flags: object) -> None:
        with tempfile.TemporaryDirectory() as folder:
            model, html = Path(folder, "<b>model.oar"), Path(folder, "report.html")
            model.write_text(f"oarlock 1\n{program}\n")
            done = oarlock("inspect", model, "--html", html, "--json", *flags)
            assert done.returncode == 0, done.stderr
            page.goto(html.as_uri())
        self.page, self.plan = page, json.loads(done.stdout)
        self.data: dict[str, Any] = json.loads(page.locator("#data").text_content() or "")
        self.timeline, self.arenas = page.locator("#timeline .chart"), page.locator("#arenas .chart")
        self.rows = page.locator("#costliest tbody tr")

    def hover(self, chart: Locator, across: float, down: float) -> str:
        box = bounds(chart)
        self.page.mouse.move(box["x"] + across * box["width"], box["y"] + down * box["height"])
        return self.page.locator("#tooltip").inner_text()

    def tooltips(self, chart: Locator, node: str) -> str:
        """Zooms to a node first, so that its box is wide however long the other kernels took."""
        self.rows.filter(has=self.page.get_by_text(node, exact=True)).click()
        return str(chart.evaluate(SWEEP))

    def check_arenas(self) -> None:
        """Blocks that are in use together lie apart, within the plan's own figures."""
        for key, figure in [("size", "arena_bytes"), ("lowerBound", "lower_bound_bytes")]:
            assert sum(arena[key] for arena in self.data["arenas"]) == self.plan[figure] > 0
        for arena in self.data["arenas"]:
            blocks = [block[2:] for block in arena["blocks"]]
            for index, (offset, size, start, end) in enumerate(blocks):
                assert offset + size <= arena["size"]
                for other, other_size, other_start, other_end in blocks[:index]:
                    apart = offset + size <= other or other + other_size <= offset
                    assert apart or end <= other_start or other_end <= start


def bounds(chart: Locator) -> FloatRect:
    chart.scroll_into_view_if_needed()
    box = chart.bounding_box()
    assert box
    return box


def test_hovering_and_the_table_name_the_source_nodes(page: Page) -> None:
    report = Report(page, BRANCHES, "--threads", 1)
    report.check_arenas()
    assert report.data["arenas"][0]["fullest"]["bytes"] == report.plan["lower_bound_bytes"]
    assert "lower bound" in (report.arenas.locator("canvas").get_attribute("aria-label") or "")
    for chart in (report.timeline, report.arenas):
        assert "left (MatMul)\nfused with left/tanh (Tanh)" in report.tooltips(chart, "left (MatMul)")
    shares = [float(row.locator("td").nth(1).inner_text().rstrip("%")) for row in report.rows.all()]
    assert len(shares) == 4 and shares == sorted(shares, reverse=True) and abs(sum(shares) - 100) < 0.3
    assert "fused with left/tanh (Tanh)" in report.rows.filter(has_text="left (MatMul)").inner_text()
    assert "fused with …/tanh (Tanh)" in report.rows.filter(has_text="head/join (MatMul)").inner_text()
    assert "head/join (MatMul)" in page.locator("#fullest").inner_text()


def test_lanes_and_streams_show_what_they_wait_for(page: Page) -> None:
    for kind, flags in [("lane", ["--threads", "2", "--mode=parallel"]), ("stream", ["--device=sim", "--streams=2"])]:
        report = Report(page, BRANCHES, *flags)
        report.check_arenas()
        assert len(report.data["lanes"]) == report.plan["lanes"] == 2
        assert len(report.data["kernels"]) == report.plan["kernels"]
        seen = report.tooltips(report.timeline, "head/join (MatMul)")
        assert re.search(rf"on {kind} (\d)\nafter (right|left) on {kind} (?!\1)", seen), seen


def test_each_stage_has_its_arena_and_waits_for_the_one_before(page: Page) -> None:
    report = Report(page, CHAIN, "--shape=x=4x64x128", "--threads=1", "--cut-after=second", "--micro-batches=2")
    report.check_arenas()
    assert report.arenas.count() == 2 and "third (Softmax)" in report.tooltips(report.arenas.nth(1), "third (Softmax)")
    assert "third waits for second on stage 0" in report.tooltips(report.timeline, "second (Softmax)")
    assert "on stage 1, lane 0, micro-batch 1" in report.tooltips(report.timeline, "fourth (Softmax)")
    assert len(report.data["waits"]) == 2


def test_each_trip_of_a_loop_is_drawn_and_counted(page: Page) -> None:
    report = Report(page, LOOP, "--threads", 1)
    report.check_arenas()
    calls = {entry["nodes"][0][0]: entry["calls"] for entry in report.data["instructions"]}
    assert calls == {"body": 3, "body/softmax": 3, "after": 1} and len(report.data["kernels"]) == 7
    assert "segments" in page.locator("#inputs").inner_text()


def test_a_model_with_no_kernel_has_a_page(page: Page) -> None:
    report = Report(page, "input %x: f32[0]\noutput %x")
    assert report.rows.count() == 0 and "nothing in an arena" in page.locator("#arenas").inner_text()


def test_names_stay_text(page: Page) -> None:
    lines = [f"%{at + 1} = matmul %{at}, %0  @{json.dumps(name)}({json.dumps(name)})" for at, name in enumerate(MARKUP)]
    report = Report(page, "\n".join(["input %0: f32[128, 128]", *lines, f"output %{len(lines)}"]), "--threads", 1)
    for node in (f"{name} ({name})" for name in MARKUP):
        assert node in report.tooltips(report.timeline, node)
    assert page.title().endswith("<b>model.oar \N{EN DASH} Oarlock")
    assert page.locator("script").count() == 2 and page.locator("img, h1 b").count() == 0


def test_the_policy_lets_nothing_reach_the_network(page: Page) -> None:
    asked = []

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self) -> None:
            asked.append(self.path)
            self.send_error(404)

    Report(page, LOOP)
    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        attempt = """url => new Promise((resolve) => {
          document.addEventListener("securitypolicyviolation", (event) => resolve(event.effectiveDirective));
          fetch(url, { mode: "no-cors" }).then(() => resolve("fetched"), () => setTimeout(resolve, 5000, "failed"));
        })"""
        outcome = page.evaluate(attempt, f"http://127.0.0.1:{server.server_port}/")
        server.shutdown()
    assert (outcome, asked) == ("connect-src", [])


def test_ten_thousand_instructions_can_be_searched_zoomed_and_hovered(page: Page) -> None:
    lines = [f'%{at + 1} = tanh %{at}  @"node {at}"(Tanh)' for at in range(10_000)]
    report = Report(page, "\n".join(["input %0: f32[256]", *lines, "output %10000"]), "--no-optimize", "--threads", 1)
    assert len(report.data["kernels"]) == 10_000 and page.locator("*").count() < 1000

    page.get_by_label("Filter").fill("node 7777 ")
    assert report.rows.count() == 1
    report.rows.click()
    # The chart's middle lies a little to the right of the element's, because of the labels.
    assert report.hover(report.timeline, 0.55, 0.3).startswith("node 7777 (Tanh)")

    page.get_by_role("button", name="Whole run").click()
    before, box = report.timeline.screenshot(), bounds(report.timeline)
    page.mouse.move(box["x"] + 0.5 * box["width"], box["y"] + 10)
    page.mouse.down()
    page.mouse.move(box["x"] + 0.6 * box["width"], box["y"] + 10)
    page.mouse.up()
    page.mouse.move(0, 0)
    assert report.timeline.screenshot() != before
    report.timeline.dblclick()
    page.mouse.move(0, 0)
    assert report.timeline.screenshot() == before


def failures(page: Page) -> Iterator[str]:
    faults: list[str] = []
    page.on("pageerror", lambda error: faults.append(error.message))
    page.on("request", lambda request: None if request.url.startswith("file:") else faults.append(request.url))
    for name, test in list(globals().items()):
        if name.startswith("test_"):
            faults.clear()
            test(page)
            print(f"{'FAILED' if faults else 'ok':8}{name}")
            yield from faults


def main() -> int:
    chromium = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
    if not chromium:
        sys.exit("the tests of `inspect --html` need chromium or google-chrome on the path")
    with sync_playwright() as playwright:
        offline = ["--disable-quic", "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"]
        browser = playwright.chromium.launch(executable_path=chromium, args=["--disable-gpu", *offline])
        faults = list(failures(browser.new_page(viewport={"width": 1280, "height": 900})))
    print(*faults, sep="\n", end="")
    return int(bool(faults))


if __name__ == "__main__":
    sys.exit(main())
