"""Trials, capture, recalibration and rollback, from the page."""

import tarfile

import pytest

from tests.servers import TOKEN, wait_until
from tests.service.console.steps import KEY, MARKUP, choose_photo, click_and_answer, enter, serve_demo_as
from trtserve.engines.store import GRAPH, Store
from trtserve.engines.store.model_records import Capture, Thresholds
from trtserve.service.demo import LABELS
from trtserve.service.demo.scenes import write_scenes

CANDIDATE = "c" * 12
RENAMED = tuple(MARKUP if label == "car" else label for label in LABELS)


@pytest.fixture(scope="module")
def store(server):
    """It has `CANDIDATE`, which is the demo's engine with another name for cars."""
    store = Store(server.store)
    live = store.resolve("demo")
    files = {file: store.read(live.id, file) for file in live.checksums}
    changes = {"id": CANDIDATE, "name": "renamed", "spec": live.spec.model_copy(update={"labels": RENAMED})}
    store.add_engine(live.model_copy(update=changes), files, {"cpu": files[GRAPH]})
    return store


@pytest.fixture(scope="module")
def photos(tmp_path_factory):
    return [path.read_bytes() for path in write_scenes(tmp_path_factory.mktemp("photos"), 6, 1001)]


def open_panel(page, server, name):
    engine = serve_demo_as(server, name)
    enter(page, "Admin token", TOKEN)
    page.locator("#rollout-model").select_option(name)
    return engine


def detect(server, name, photo):
    return server.detect(photo, name, {"Authorization": f"Bearer {KEY}"}).raise_for_status().json()["engine"]


def press(page, name):
    page.get_by_role("button", name=name, exact=True).click()


def test_a_trial_is_started_watched_changed_ended_and_promoted(expect, page, server, store, photos):
    page.set_viewport_size({"width": 400, "height": 800})
    live = open_panel(page, server, "tried")
    status = page.locator("#trial-status")
    page.get_by_label("Candidate").select_option(CANDIDATE)
    press(page, "Start trial")
    expect(status).to_contain_text(f"{CANDIDATE} is a shadow")
    expect(page.get_by_role("list", name="Engines of tried")).to_contain_text("On trial")
    assert {detect(server, "tried", photo) for photo in photos} == {live}

    page.get_by_label("Answers, in %").fill("100")
    page.get_by_label("End past errors").fill("7")
    # The figures arrive while those are typed.
    expect(page.get_by_role("table", name="Agreement by class")).to_contain_text(f"{MARKUP}0.0%")
    assert page.evaluate("document.documentElement.scrollWidth") == 400
    press(page, "Change trial")
    expect(status).to_contain_text("answers 100% of requests")
    expect(page.get_by_label("End past errors")).to_have_value("7")
    trial = store.model("tried").trial
    assert (trial.percent, trial.max_error_rate, trial.max_disagreement) == (100, 0.07, None)

    press(page, "End trial")
    expect(status).to_contain_text("has ended. Ended on request.")
    expect(page.get_by_role("button", name="Start trial")).to_be_focused()
    expect(page.get_by_label("Answers, in %")).to_have_value("0")

    page.get_by_label("Candidate").select_option(CANDIDATE)
    press(page, "Start trial")
    click_and_answer(page, "Promote", accept=False)
    assert store.model("tried").engine == live
    click_and_answer(page, "Promote", accept=True)
    expect(status).to_contain_text(f"Engine {CANDIDATE} was activated.")
    wait_until(lambda: detect(server, "tried", photos[0]) == CANDIDATE)


def test_pictures_are_captured_downloaded_and_built_on(expect, page, server, store, photos):
    live = open_panel(page, server, "kept")
    page.get_by_label("Keep pictures in dataset").fill("../door")
    press(page, "Start capture")
    expect(page.locator("#capture-error")).to_contain_text("../door")

    page.get_by_label("Keep pictures in dataset").fill("door")
    page.get_by_label("Share of all").fill("100")
    page.get_by_label("Also scores from").fill("0.3")
    page.get_by_label("Up to, in MB").fill("2.5")
    press(page, "Start capture")
    expect(page.locator("#capture-size")).to_have_text("0.0 kB of 2.5 MB.")
    assert store.model("kept").capture == Capture(dataset="door", share=1, scores=(0.3, 1), max_bytes=2_500_000)
    for photo in photos:
        detect(server, "kept", photo)
    expect(page.get_by_role("list", name="Datasets")).to_contain_text(f"door {len(photos)} photos")
    expect(page.get_by_label("On dataset")).to_have_value("door")
    press(page, "Stop capture")
    expect(page.locator("#capture-status")).to_contain_text("Off")
    assert store.model("kept").capture is None

    page.get_by_label("A download holds").select_option("coco")
    with page.expect_download() as started:
        press(page, "Download dataset door")
    assert started.value.suggested_filename == "door.tar"
    with tarfile.open(started.value.path()) as archive:
        files = {member.name: archive.extractfile(member).read() for member in archive}
    assert set(photos) < set(files.values()) and b"Model-labelled" in files["annotations.json"]

    # The demo's engine was asked for in FP32, so six photos are enough.
    press(page, "Recalibrate")
    build = page.locator("#build-list li", has_text="Build of kept")
    expect(build).to_contain_text(f"They agree on 100.0% of the objects in {len(photos)} photos")
    built = build.locator("code").inner_text()
    expect(page.locator("#recalibration-outcome")).to_have_text(f"Engine {built} is built.")
    expect(page.get_by_label("Candidate")).to_have_value(built)
    assert store.model("kept").engine == live != built


def test_a_builds_warnings_stand_beside_it_and_its_trial(expect, page, server):
    live = open_panel(page, server, "warned")
    job = server.build(name="warned", labels="\n".join(RENAMED), activate="false")
    build = page.locator("#build-list li", has_text="Build of warned")
    expect(build.get_by_role("table", name=f"Against engine {live}")).to_contain_text("One image")
    expect(build.locator(".warning")).to_contain_text(f"1 added ({MARKUP})")
    page.get_by_label("Candidate").select_option(job["engine"])
    expect(page.locator("#trial-warnings")).to_contain_text("1 removed (car)")


@pytest.mark.parametrize(("name", "answer", "conf"), [("kept-conf", "Keep today's", 0.6), ("undone", "Restore", 0.25)])
def test_a_rollback_asks_about_changed_thresholds(expect, page, server, store, name, answer, conf):
    earlier = open_panel(page, server, name)
    store.activate(name, CANDIDATE)
    store.set_defaults(name, Thresholds(conf=0.6))
    press(page, f"Roll back {name}")
    question = page.get_by_role("dialog", name=f"Roll {name} back to engine {earlier}?")
    expect(question).to_contain_text("conf was 0.25 and is 0.6")
    page.keyboard.press("Escape")
    expect(page.get_by_role("button", name=f"Roll back {name}", exact=True)).to_be_enabled()
    assert store.model(name).engine == CANDIDATE

    press(page, f"Roll back {name}")
    question.get_by_role("button", name=answer).click()
    wait_until(lambda: store.model(name).engine == earlier)
    assert store.model(name).defaults.conf == conf


def test_boxes_follow_a_rollback_of_an_engine_that_no_list_showed(expect, page, server, store, photos):
    live = serve_demo_as(server, "undone")
    enter(page, "API key", KEY)
    page.locator("#model").select_option("undone")
    # A hidden page asks for no lists.
    page.evaluate("Object.defineProperty(document, 'hidden', {value: true, configurable: true})")
    server.admin.post("/admin/models/undone/activate", json={"engine": CANDIDATE}).raise_for_status()
    choose_photo(page, "scene.jpg", photos[0])
    expect(page.locator("#photo-summary")).to_contain_text(CANDIDATE)

    server.admin.post("/admin/models/undone/rollback").raise_for_status()
    page.evaluate("delete document.hidden")
    expect(page.locator("#photo-summary")).to_contain_text(live)
