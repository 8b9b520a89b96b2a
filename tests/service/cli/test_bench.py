import json

import pytest

from tests.servers import Server


@pytest.fixture(scope="module")
def url(demo_store):
    with Server(demo_store.root, api_key="key") as server:
        yield f"{server.url}/v1/models/demo/detect"


def test_one_row_for_each_number_of_clients(trtserve, url, scenes):
    outcome = trtserve(
        "bench", url, scenes, "--clients", 1, "--clients", 3, "--seconds", 0.3, "--api-key", "key", "--json"
    )
    assert outcome.status == 0, outcome.err
    loads = json.loads(outcome.out)
    assert [load["clients"] for load in loads] == [1, 3]
    assert all(load["images_per_second"] > 0 and load["p99_ms"] >= load["p50_ms"] > 0 for load in loads)
    assert all(load["errors"] == {} for load in loads)


def test_failed_requests_are_counted_and_fail_the_command(trtserve, url, scenes, tmp_path):
    (tmp_path / "notes.jpg").write_text("not a picture")
    files = (scenes / "scene-0000.jpg", tmp_path / "notes.jpg")
    outcome = trtserve("bench", url, *files, "--clients", 2, "--seconds", 0, "--api-key", "key")
    assert outcome.status == 1
    assert "1 x 415" in outcome.out


def test_a_missing_key_is_one_clear_message(trtserve, url, scenes):
    outcome = trtserve("bench", url, scenes)
    assert outcome.status == 1
    assert "answered 401" in outcome.err


def test_an_address_without_a_scheme_is_refused(trtserve, scenes):
    outcome = trtserve("bench", "localhost:8000", scenes)
    assert outcome.status == 1
    assert "is not a URL like" in outcome.err
