"""Checks the status page of a server under load, in Chromium."""

import json
import re
import signal
import subprocess
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager

import grpc
from harness import (
    LAB,
    SCREENSHOT_DIRECTORY,
    Server,
    build_load_command,
    open_browser_page,
    run_process,
    run_server,
    wait_until,
)
from playwright.sync_api import Locator, Page, expect
from raincheck.lab.v1 import lab_pb2, lab_pb2_grpc

MARKUP = "<img src=x onerror=alert(1)><i>&amp;"
NONZERO = re.compile(r"[1-9]")


@contextmanager
def open_status_page(page: Page) -> Iterator[tuple[Server, lab_pb2_grpc.LabServiceStub]]:
    """Starts a server, and shows its status page until the server is stopped."""
    with (
        run_server("raincheck-lab", "--caller-metadata", "caller") as server,
        grpc.insecure_channel(server.address) as channel,
    ):
        page.set_viewport_size({"width": 1280, "height": 900})
        page.goto(f"http://{server.admin_address}/")
        expect(page.locator("#state")).to_have_text("Serving")
        yield server, lab_pb2_grpc.LabServiceStub(channel)
        assert not re.search("NaN|undefined|Infinity", page.inner_html("main"))
        page.goto("about:blank")


def find_cell(page: Page, table: str, row_text: str, column: str) -> Locator:
    return page.locator(f"#{table} tr", has_text=row_text).locator(f'[data-label="{column}"]')


def check_rendering(page: Page) -> None:
    with open_status_page(page) as (_, lab):
        lab.Echo(lab_pb2.EchoRequest(), timeout=30)
        request = lab_pb2.PostponeRequest(name="stuck", holds=1)
        held_call = lab.Postpone.future(request, timeout=120, metadata=(("caller", MARKUP),))
        expect(page.locator("#methods")).to_contain_text("Echo")
        expect(page.locator("#calls")).to_contain_text(re.compile(r"filed at \S+/lib.rs:\d+"))
        for table in "#calls", "#callers":
            expect(page.locator(table)).to_contain_text(MARKUP)
        expect(page.locator("img, i")).to_have_count(0)
        expect(page.locator("#pipeline li", has_text="Held").locator("b")).to_have_text("1")
        expect(page.locator("#charts svg")).to_have_count(3)
        check_narrow_widths(page)

        lab.Release(lab_pb2.ReleaseRequest(name="stuck"), timeout=30)
        held_call.result()
        expect(page.locator("#calls")).not_to_contain_text("filed")
    print("The status page updates, escapes client input, and is readable at every width.")


def check_narrow_widths(page: Page) -> None:
    """Requires that nothing scrolls sideways, and that a method's name has at most two lines."""
    measure_layout = """() => {
        const names = document.querySelectorAll(":is(#methods, #calls) td:first-child span");
        const countLines = (name) => new Set([...name.getClientRects()].map(({top}) => top)).size;
        const boxes = [document.documentElement, ...document.querySelectorAll("section > div")];
        const overflows = boxes.map((box) => box.scrollWidth - box.clientWidth);
        return [Math.max(0, ...[...names].map(countLines)), Math.max(...overflows)];
    }"""
    for width in 320, 390, 600, 820, 1024, 1280:
        page.set_viewport_size({"width": width, "height": 900})
        line_count, overflow = page.evaluate(measure_layout)
        assert line_count in (1, 2) and overflow == 0, (width, line_count, overflow)


def start_work_load(
    stack: ExitStack, server: Server, caller: str, data: dict[str, int], rate: int
) -> None:
    flags = ["-r", str(rate), "-z", "2m", "--timeout", "500ms", "-H", f"caller: {caller}"]
    stack.enter_context(run_process(*build_load_command(server, f"{LAB}/Work", data, *flags)))


def check_overload(page: Page) -> None:
    """One caller offers twice the backend's 50 calls a second."""
    with open_status_page(page) as (server, _), ExitStack() as load:
        start_work_load(load, server, "flood", {"backend_micros": 20_000}, 100)
        sentence = rf"their backend .* Refusing [\d.]+ per second .* {LAB}/Work and from flood\."
        expect(page.locator("#diagnosis")).to_contain_text(re.compile(sentence))
        expect(page.locator("#state")).to_have_text("Overloaded")
        for table, row in ("refusals", "backlog"), ("methods", "Work"), ("callers", "flood"):
            expect(find_cell(page, table, row, "Refused/s")).to_contain_text(NONZERO)
        expect(page.locator("#pipeline li", has_text="OK").locator("b")).to_contain_text(NONZERO)
        check_narrow_widths(page)

        load.close()
        expect(page.locator("#state")).to_have_text("Serving")
        expect(page.locator("#diagnosis")).to_be_empty()
        expect(find_cell(page, "refusals", "backlog", "Refused/s")).to_have_text("0")
    print("An overload is shown with its reason, method and caller, until it ends.")


def check_caller_order(page: Page) -> None:
    """The harmless caller uses more thread time, and its fast calls can delay the first refusal."""
    with open_status_page(page) as (server, _), ExitStack() as load:
        start_work_load(load, server, "harmless", {"block_micros": 20_000}, 10)
        start_work_load(load, server, "flood", {"backend_micros": 20_000}, 100)
        sentence = rf"their backend .* {LAB}/Work and from flood\."
        expect(page.locator("#diagnosis")).to_contain_text(re.compile(sentence))
        expect(page.locator("#state")).to_have_text("Overloaded")
        expect(page.locator("#callers td:first-child")).to_have_text(["flood", "harmless"])
    print("The caller that floods a backend is named, and listed first.")


def check_percentiles(page: Page) -> None:
    """The true percentiles lie between the hold's duration and those that the client measures."""
    with open_status_page(page) as (server, lab):
        lab.Work(lab_pb2.WorkRequest(hold_micros=245_000), timeout=30)
        flags = ["--rate", "400", "--total", "600", "--max-lag", "1h", "--json", "-"]
        command = build_load_command(server, f"{LAB}/Work", {"hold_micros": 105_000}, *flags)
        report = json.loads(subprocess.run(command, check=True, capture_output=True).stdout)
        page.reload()
        text = find_cell(page, "methods", "Work", "Total").inner_text()
        shown = re.findall(r"([\d.]+) (m?s)", text)
        for (number, unit), name in zip(shown, ["p50", "max"], strict=True):
            millis = float(number) * (1 if unit == "ms" else 1000)
            assert 0.95 * 105 <= millis <= 1.05 * report["latency_ms"][name], text
    print(f"Calls of 105 ms have a median and 99th percentile of {text}.")


def check_held_calls(page: Page) -> None:
    with open_status_page(page) as (_, lab):
        calls = [lab.Postpone.future(lab_pb2.PostponeRequest(holds=50), timeout=120)]
        holds = re.compile(r"filed at \S+\s15 × filed at \S+\sand 34 more holds")
        expect(page.locator("#calls")).to_contain_text(holds)
        request = lab_pb2.PostponeRequest(holds=1)
        calls += [lab.Postpone.future(request, timeout=120) for _ in range(39)]
        expect(page.locator("#calls")).to_contain_text("and 35 more calls")

        def is_level_at_40() -> bool:
            top_label, top, points = page.evaluate("""() => {
                const chart = document.querySelector('svg[aria-label="Peak depth"]');
                const points = chart.querySelector("polyline.blue")?.points ?? [];
                return [
                    chart.querySelectorAll("text")[2].textContent,
                    chart.querySelectorAll("path")[2].getBBox().y,
                    [...points].map(({y}) => y),
                ];
            }""")
            return bool(top_label == "40" and points[-3:] == [top] * 3)

        wait_until("a level line at 40 calls in flight", is_level_at_40)
    print("Held calls stay on the chart, and the calls and holds that are not listed are counted.")


def check_selection_and_outage(page: Page) -> None:
    with open_status_page(page) as (server, lab):
        lab.Echo(lab_pb2.EchoRequest(), timeout=30)
        expect(page.locator("#methods")).to_contain_text("Echo")
        paused_marks = page.locator("mark:visible")
        expect(paused_marks).to_have_count(0)

        page.keyboard.press("Control+A")
        expect(page.locator("section:has(#methods) mark")).to_be_visible()
        lab.Work(lab_pb2.WorkRequest(), timeout=30)
        uptime = page.locator("#state-detail")
        for _ in range(2):
            expect(uptime).not_to_have_text(uptime.inner_text())
        expect(page.locator("#methods")).not_to_contain_text("Work")

        server.process.send_signal(signal.SIGSTOP)
        expect(page.locator("#state")).to_contain_text(re.compile(r"Unreachable since \d+:\d+"))
        expect(page.locator("main")).to_have_class("stale")
        server.process.send_signal(signal.SIGCONT)
        expect(page.locator("#state")).to_have_text("Serving")

        # A click leaves a collapsed selection in the section, which must not pause it.
        page.locator("#methods td").first.click()
        expect(paused_marks).to_have_count(0)
        expect(page.locator("#methods")).to_contain_text("Work")
    print("A section with a selection is marked as paused, and the header still updates.")


def run_checks(checks: list[Callable[[Page], None]]) -> None:
    with open_browser_page(1280, 900) as page:
        browser_errors: list[str] = []
        requested_urls: list[str] = []
        page.on("console", lambda message: browser_errors.append(message.text))
        page.on("pageerror", lambda error: browser_errors.append(error.message))
        page.on("request", lambda request: requested_urls.append(request.url))
        for check in checks:
            check(page)
    assert not browser_errors, browser_errors
    external_urls = [url for url in requested_urls if not url.startswith("http://127.0.0.1:")]
    assert requested_urls and not external_urls, external_urls


def check_status_page() -> None:
    """The checks mostly wait for seconds to pass, so they run concurrently in two browsers."""
    groups: list[list[Callable[[Page], None]]] = [
        [check_rendering, check_overload, check_caller_order],
        [check_percentiles, check_held_calls, check_selection_and_outage],
    ]
    with ThreadPoolExecutor(len(groups)) as pool:
        list(pool.map(run_checks, groups))


def take_screenshot() -> None:
    """Runs two constant-rate clients, and one that exceeds the back end's 200 calls a second."""
    with ExitStack() as stack:
        page = stack.enter_context(open_browser_page(1280, 900))
        server = stack.enter_context(run_server("raincheck-lab", "--caller-metadata", "caller"))
        constant_rate_flags = ["--duration", "60s", "--arrivals", "poisson", "--rate"]
        for caller, method, data, flags in [
            ("checkout", "Echo", {}, [*constant_rate_flags, "300"]),
            (
                "search",
                "Work",
                {"block_micros": 2000, "backend_micros": 1000},
                [*constant_rate_flags, "40"],
            ),
            ("import", "Work", {"backend_micros": 5000}, ["--stages", "100:12s,300:48s"]),
        ]:
            flags = [*flags, "--timeout", "500ms", "--header", f"caller: {caller}"]
            stack.enter_context(
                run_process(*build_load_command(server, f"{LAB}/{method}", data, *flags))
            )
        time.sleep(30)
        page.goto(f"http://{server.admin_address}/")
        expect(page.locator("#diagnosis")).to_contain_text("Refusing")
        height = page.locator("section:has(#calls)").evaluate("e => e.offsetTop + e.offsetHeight")
        page.set_viewport_size({"width": 1280, "height": height + 16})
        page.screenshot(path=f"{SCREENSHOT_DIRECTORY}/status.png")


if __name__ == "__main__":
    expect.set_options(timeout=30_000)
    check_status_page()
    if SCREENSHOT_DIRECTORY:
        take_screenshot()
