import pytest

from trtserve.engines.pipeline.build import build_engine
from trtserve.engines.pipeline.options import BuildOptions
from trtserve.engines.store import Store
from trtserve.service.demo import DETECTOR
from trtserve.service.demo.scenes import write_scenes

pytestmark = pytest.mark.gpu


def test_an_interrupted_calibration_ends_once_the_timings_are_saved(backend, tmp_path):
    def interrupt(step):
        if step.stage == "calibrate" and step.fraction > 0:
            raise KeyboardInterrupt

    write_scenes(tmp_path / "photos", 600)
    store = Store(tmp_path / "store")
    asked = (store, backend, DETECTOR, BuildOptions(precision="int8", optimization_level=0), tmp_path / "photos")
    with pytest.raises(KeyboardInterrupt):
        build_engine(*asked, listener=interrupt)
    assert list(store.timing.iterdir())
    assert build_engine(*asked).manifest.verdict.passed
