"""The page of `mesh-report --html`, in Chromium."""

import re

import pytest
from support import ROOT, peer_module, peer_tool

from mesh_dialect.tools.mesh_report import main

playwright = peer_module("playwright.sync_api")
expect = playwright.expect

TENSOR_PARALLEL = ROOT / "examples/report/tensor_parallel.mlir"
SHARDED_WEIGHTS = ROOT / "examples/report/sharded_weights.mlir"
OFFLINE = [
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
]


@pytest.fixture(scope="module")
def browser():
    executable = peer_tool("chromium")
    with playwright.sync_playwright() as driver:
        yield driver.chromium.launch(executable_path=executable, args=OFFLINE)


@pytest.fixture
def open_report(browser, tmp_path):
    """Every test also checks that the page raises no error and loads nothing but itself."""
    page, path = browser.new_page(viewport={"width": 1300, "height": 850}), tmp_path / "page.html"
    problems = []
    for event in ("pageerror", "console", "dialog"):
        page.on(event, lambda what: problems.append(what))
    page.on("request", lambda sent: sent.url == path.as_uri() or problems.append(sent.url))

    def open_(*arguments):
        assert main([*map(str, arguments), "--html", str(path)]) == 0
        page.goto(path.as_uri())
        return page

    yield open_
    page.close()
    assert problems == []


def tiles(page, figure=0):
    return page.locator("#detail figure").nth(figure).locator("td")


def test_a_collective_shows_its_line_and_the_tiles_before_and_after(open_report):
    page = open_report(TENSOR_PARALLEL)
    expect(page.locator("#totals")).to_contain_text("1.5 MiB")
    page.locator(".collective", has_text="all_gather").click()
    expect(page.locator(".line.chosen")).to_contain_text("%h = linalg.matmul")
    expect(tiles(page, 0)).to_have_text(list("01234567"))
    expect(tiles(page, 1)).to_have_text(["0..3", "4..7"])
    page.keyboard.press("ArrowDown")
    expect(page.locator("#detail")).to_contain_text("reduce_scatter")
    expect(tiles(page, 0)).to_have_text(["0 + 1 + 2 + 3", "4 + 5 + 6 + 7"])
    page.locator(".line", has_text="%h = linalg.matmul").locator(".op").click()
    expect(page.locator("#detail")).to_contain_text("all_gather")
    page.locator("#detail p", has_text="Why").locator("button").last.click()
    expect(page.locator(".line.chosen")).to_contain_text("mesh.shard")


def test_a_value_shows_its_tiles_when_clicked_or_named(open_report):
    page = open_report(TENSOR_PARALLEL)
    page.locator(".value", has_text="%up").last.click()
    expect(tiles(page)).to_have_text(["0,4", "1,5", "2,6", "3,7"])
    page.fill("#find-value", "relu")
    expect(page.locator("#detail")).to_contain_text("256x1024 per device")
    expect(page.locator(".line.chosen")).to_contain_text("%relu = ")


def test_two_files_are_compared_and_each_can_be_opened(open_report):
    page = open_report(TENSOR_PARALLEL, SHARDED_WEIGHTS)
    expect(page.locator("#totals tr", has_text="Bytes sent").locator(".worse")).to_have_count(1)
    page.locator("#files button").last.click()
    expect(page.locator(".line").first).to_contain_text("The same block")


def test_names_with_markup_stay_text(open_report, tmp_path):
    markup = "</script><img src=x onerror=alert(1)><!--<script>{data}&amp;"
    path = tmp_path / "<b>bold.mlir"
    text = TENSOR_PARALLEL.read_text().replace("@m,", f'@"m{markup}",')
    text = text.replace("@m(", f'@"m{markup}"(').replace("@block", f'@"f{markup}"')
    path.write_text(f"// {markup}\n" + text.replace('"model"', f'"{markup}"'))
    page = open_report(path, path)
    assert (page.locator("img").count(), page.locator("script").count()) == (0, 2)
    expect(page.locator("#functions")).to_have_text(f"@f{markup}")
    expect(page.locator(".line").first).to_have_text(f"// {markup}")
    expect(page.locator("#detail")).to_contain_text(f"over {markup} of @m{markup}")
    expect(page.locator("#totals th").nth(1)).to_have_text(str(path))


def test_a_program_without_a_mesh_still_has_a_page(open_report, tmp_path):
    (tmp_path / "plain.mlir").write_text("func.func @f() { return }\nfunc.func @g() { return }")
    page = open_report(tmp_path / "plain.mlir")
    page.select_option("#functions", "@g")
    expect(page.locator("#collectives")).to_have_text("Nothing is sent.")
    expect(page.locator(".line.chosen")).to_contain_text("@g")


def deep_model(layers):
    type_, lines = "tensor<64x32xf32>", []
    for n in range(layers):
        lines.append(f"%a{n} = mesh.shard %x{n} to <@m, [[0]]> : {type_}")
        lines += ["// the rest of the layer"] * 600
        lines.append(f"%b{n} = mesh.shard %a{n} to <@m, [[], [0]]> annotate_for_users : {type_}")
        lines.append(f"%x{n + 1} = arith.negf %b{n} : {type_}")
    head = f"mesh.mesh @m(shape = 4)\nfunc.func @main(%x0: {type_}) -> {type_} {{\n"
    return head + "\n".join(lines) + f"\nreturn %x{layers} : {type_}\n}}"


def test_48_layers_can_be_filtered_and_reached(open_report, tmp_path):
    (tmp_path / "deep.mlir").write_text(deep_model(48))
    page = open_report(tmp_path / "deep.mlir")
    expect(page.locator(".collective")).to_have_count(95)
    assert page.locator(".value").count() < 20  # only the lines in view are worked on
    page.select_option("#order", "line")
    page.locator(".collective").last.click()
    expect(page.locator(".line.chosen")).to_be_in_viewport()
    expect(page.locator(".line.chosen .value").first).to_have_text("%b47")
    page.locator("#chart").click(position={"x": 1, "y": 20})
    assert page.evaluate("document.getElementById('program').scrollTop") < 603 * 18
    page.locator("#detail button", has_text="48 alike").click()
    expect(page.locator(".collective")).to_have_count(48)
    page.fill("#filter", "all_gather")
    expect(page.locator("#collectives")).to_have_text("None matches.")


@pytest.mark.slow
def test_the_timeline_needs_a_machine_and_leads_to_the_lines(open_report):
    expect(open_report(TENSOR_PARALLEL).locator("#time")).to_be_hidden()
    page = open_report(TENSOR_PARALLEL, "--machine=cpu")
    expect(page.locator("#totals")).to_contain_text("Exposed communication")
    page.locator("#timeline").click(position={"x": 300, "y": 10})
    expect(page.locator("#time-at")).to_contain_text("linalg.matmul")
    expect(page.locator(".line.chosen")).to_contain_text("%h = linalg.matmul")


@pytest.mark.slow
@pytest.mark.parametrize("flags", [[], ["--machine", "tpu-v5e"]])
def test_the_schedule_shows_each_stage_at_work_and_idle(open_report, flags):
    page = open_report(ROOT / "examples/pipeline.mlir", *flags)
    expect(page.locator("#stages td:first-child")).to_have_text(["@first", "@second"])
    expect(page.locator("#time")).to_be_hidden()
    first, second = page.locator("#stages svg").all()
    assert first.locator("path.second").get_attribute("d").count("M") == 8
    x, width = re.match(
        r"M([\d.]+) 1h([\d.]+)", first.locator("path.first").get_attribute("d")
    ).groups()
    position = {"x": first.bounding_box()["width"] * (float(x) + float(width) / 2) / 1000, "y": 8}
    first.hover(position=position)
    expect(page.locator("#stage-at")).to_contain_text("@gradients_first_forward, run 1")
    second.hover(position=position)
    expect(page.locator("#stage-at")).to_have_text("idle")
    first.click(position=position)
    expect(page.locator(".line.chosen")).to_have_count(1)
