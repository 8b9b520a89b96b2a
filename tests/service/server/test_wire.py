"""Seeded properties of the frames, the arena and the parsers of a request."""

import mmap
from contextlib import closing, suppress

import httpx
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from trtserve.detection.errors import InvalidError, TrtserveError
from trtserve.detection.image.pictures import Picture
from trtserve.detection.results import Detections, Options
from trtserve.service.api.multipart import Part, parts_of
from trtserve.service.ipc import wire
from trtserve.service.worker.arena import Arena
from trtserve.service.worker.query import DetectQuery, parse_query

seeded = settings(derandomize=True, deadline=None, database=None, max_examples=100)
sides, shares = st.integers(1, 100_000), st.floats(0, 1)
classes = st.none() | st.frozensets(st.integers(0, 100_000), max_size=20)
options = st.builds(Options, shares, shares, st.integers(1, 3000), classes, st.booleans(), st.booleans())
subsamplings = st.sampled_from([(0, 0), (1, 1), (2, 1), (2, 2)])
pictures = st.builds(
    Picture, st.binary(max_size=200), *[sides] * 4, st.booleans(), st.integers(1, 8), subsamplings, st.booleans()
)
keys = st.integers(0, 2**64 - 1)


def in_pieces(stream, size, parse):
    parsed, unread = [], b""
    for start in range(0, len(stream), size):
        more, unread = parse(unread + stream[start : start + size])
        parsed += more
    assert unread == b""
    return parsed


@pytest.mark.slow
@seeded
@given(st.lists(st.tuples(keys, pictures, options), max_size=8), st.integers(1, 300))
def test_requests_survive_any_split_of_the_stream(requests, size):
    with closing(Arena(1 << 16)) as arena:
        sent = [(arena.put(picture.data), key, picture, query) for key, picture, query in requests]
        stream = b"".join(wire.pack_request(*request[:3], wire.pack_options(request[3])) for request in sent)
        shared = memoryview(mmap.mmap(arena.fd, 0))
        assert in_pieces(stream, size, lambda data: wire.unpack_requests(data, shared)) == sent


def test_only_a_request_that_the_runner_is_to_slice_has_its_slice():
    asked = Options(slice=640, overlap=0.3)
    for sliced, side in ((True, 640), (False, 0)):
        stream = wire.pack_request(0, 1, Picture(b"", 1, 1, 1, 1), wire.pack_options(asked, sliced=sliced))
        ((*_, received),), _ = wire.unpack_requests(stream, memoryview(b""))
        assert received == Options(slice=side, overlap=0.3)


@pytest.mark.parametrize("counts", [(), (0,), (2, 0, 5)])
def test_tiles_keep_their_own_detections(counts):
    found = [Detections(np.full((count, 6), count, np.float32), count > 2) for count in counts]
    assert wire.unpack_tiles(wire.pack_tiles(found)) == found


answers = st.lists(st.tuples(keys, st.integers(0, 599), st.binary(max_size=100)), max_size=5)


@seeded
@given(
    st.lists(st.tuples(st.builds(wire.BatchTimes, *[shares] * 5, st.booleans()), answers), max_size=5),
    st.integers(1, 300),
)
def test_answers_survive_any_split_of_the_stream(batches, size):
    stream = b"".join(
        wire.answers_frame(times, [wire.pack_answer(*item) for item in items]) for times, items in batches
    )
    received = [list(wire.unpack_answers(body)) for _, body in in_pieces(stream, size, wire.split_frames)]
    assert received == [[(*item, times) for item in items] for times, items in batches]


@seeded
@given(st.lists(st.tuples(st.booleans(), st.integers(0, 3000)), max_size=80))
def test_slots_never_overlap_and_all_room_comes_back(steps):
    size, held = 16_384, {}
    with closing(Arena(size)) as arena, mmap.mmap(arena.fd, 0) as shared:
        for number, (frees, amount) in enumerate(steps):
            if frees and held:
                slot = sorted(held)[amount % len(held)]
                arena.cancel(slot)
                arena.free(slot)
                del held[slot]
            elif (slot := arena.put(data := bytes([number + 1]) * amount)) is not None:
                held[slot] = data
            for slot, data in held.items():
                assert shared[slot] == 0 and shared[slot + wire.SLOT_HEADER :][: len(data)] == data
        for slot in held:
            arena.free(slot)
        assert arena.put(bytes(size - wire.SLOT_HEADER)) == 0
        assert arena.put(b"") is None


def test_trimming_spares_pictures_that_are_still_wanted():
    with closing(Arena(64 << 20)) as arena, mmap.mmap(arena.fd, 0) as shared:
        low, high = arena.put(bytes(40 << 20)), arena.put(b"picture")
        arena.free(low)
        arena.trim()
        assert shared[high + wire.SLOT_HEADER :][:7] == b"picture"
        arena.free(high)
        arena.trim()
        assert shared[high + wire.SLOT_HEADER :][:7] == bytes(7)


names = st.text(st.characters(codec="utf-8", categories=("L", "N")), min_size=1, max_size=12)
contents = st.lists(st.binary(max_size=20) | st.sampled_from([b"\r\n", b"--", b"\r\n--edg"]), max_size=6).map(b"".join)


def multipart(parts):
    files = [(part.name, (part.filename, part.data)) for part in parts]
    content_type = "multipart/form-data; boundary=edge0123"
    request = httpx.Request("POST", "http://test", files=files, headers={"Content-Type": content_type})
    return content_type.encode(), request.read()


@pytest.mark.slow
@seeded
@given(st.lists(st.builds(Part, names, st.none() | names, contents), min_size=1, max_size=4))
def test_multipart_gives_back_what_a_client_wrote(parts):
    assert parts_of(*multipart(parts)) == parts


@seeded
@given(st.integers(0, 250), st.integers(0, 40), st.binary(max_size=8))
def test_damaged_multipart_is_read_or_refused_as_bad_input(at, dropped, inserted):
    content_type, body = multipart([Part("image", "a.jpg", b"one"), Part("image", "b.jpg", b"two")])
    try:
        parts = parts_of(content_type, body[:at] + inserted + body[at + dropped :])
    except TrtserveError as error:
        assert error.status == 400
    else:
        assert parts is None or len(parts) <= 2


@seeded
@given(st.lists(st.tuples(st.sampled_from(list(DetectQuery.model_fields)), st.binary(max_size=8)), max_size=4))
def test_any_query_is_read_or_refused_as_invalid(pairs):
    with suppress(InvalidError):
        assert isinstance(parse_query(b"&".join(name.encode() + b"=" + value for name, value in pairs)), DetectQuery)
