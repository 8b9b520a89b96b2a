"""When a DETR's FP16 engine is kept in place of its INT8 one. tests/gpu builds both."""

import shutil
from dataclasses import replace
from functools import partial

import onnx
import pytest

from tests.engines.graph import exports
from trtserve.engines.pipeline.build import build_engine
from trtserve.engines.pipeline.inputs import in_fp16
from trtserve.engines.pipeline.options import BuildOptions
from trtserve.engines.pipeline.restart import activate_for_serving
from trtserve.engines.pipeline.rival import why_fp16
from trtserve.engines.report import read_report
from trtserve.engines.runtime.cpu import CpuBackend
from trtserve.engines.store import Store
from trtserve.engines.trt.recovery import BuildFailedError


@pytest.fixture
def report(demo_store):
    stored = read_report(demo_store, demo_store.resolve("demo").id)

    def make(milliseconds, passed=True):
        latency = stored.latency[-1].model_copy(update={"inference": milliseconds})
        verdict = stored.verdict.model_copy(update={"passed": passed})
        return stored.model_copy(update={"latency": (*stored.latency[:-1], latency), "verdict": verdict})

    return make


def test_int8_is_kept_where_it_is_clearly_faster(report):
    assert why_fp16(report(1.8), report(2)) is None


@pytest.mark.parametrize("milliseconds", [1.95, 2.2])
def test_a_small_gain_or_none_is_not_worth_int8(report, milliseconds):
    assert f"takes 2.00 ms, against {milliseconds:.2f}" in why_fp16(report(milliseconds), report(2))


def test_no_speed_makes_up_for_a_rejection(report):
    assert "rejects the INT8 engine" in why_fp16(report(1, passed=False), report(2))
    assert why_fp16(report(3), report(2, passed=False)) is None


@pytest.fixture
def build(tmp_path, scenes, monkeypatch):
    """Builds a DETR whose INT8 engine is rejected. The CPU has no FP16, so its rival is FP32."""
    onnx.save(exports.detr(), tmp_path / "detr.onnx")
    monkeypatch.setattr(
        "trtserve.engines.pipeline.build.rival_of",
        lambda inputs, backend: replace(in_fp16(inputs, backend.target), precision="fp32"),
    )
    options = BuildOptions(search=False, max_loss=0.01)
    return partial(build_engine, Store(tmp_path / "store"), CpuBackend(), tmp_path / "detr.onnx", options, scenes)


def fail_at(monkeypatch, precision):
    compile_plan = CpuBackend.compile

    def compile_or_fail(backend, graph, spec, options, progress):
        if options.precision == precision:
            raise BuildFailedError("No kernel.")
        return compile_plan(backend, graph, spec, options, progress)

    monkeypatch.setattr(CpuBackend, "compile", compile_or_fail)


@pytest.mark.slow
def test_the_rival_serves_with_its_own_notes_and_the_bar_never_moves_back(build):
    for reused in (False, True):
        steps = []
        built = build(listener=steps.append)
        assert (built.activated, built.reused, built.manifest.precision) == (True, reused, "fp32")
        notes = " ".join(built.report.notes)
        assert "no class names" in notes and "check rejects the INT8" in notes and "multiply-adds" not in notes
        bar = [step.overall for step in steps]
        assert bar == sorted(bar) and bar[-1] == 1


@pytest.mark.slow
def test_a_restart_needs_only_the_engine_that_won(build):
    store = build.args[0]
    first = build(at_start=True)
    activate_for_serving(store, first.inputs, None)
    (loser,) = (folder for folder in (store.root / "engines").iterdir() if folder.name != first.manifest.id)
    shutil.rmtree(loser)
    again = build(at_start=True)
    assert again.reused and again.manifest == first.manifest
    assert not loser.exists()


@pytest.mark.slow
@pytest.mark.parametrize(("failing", "left"), [("int8", "fp32"), ("fp32", "int8")])
def test_one_failed_compilation_leaves_the_other_engine(build, monkeypatch, failing, left):
    fail_at(monkeypatch, failing)
    report = build().report
    assert report.precision == left
    assert any(note.endswith("build failed. No kernel.") for note in report.notes)
