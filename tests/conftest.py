import os
from pathlib import Path

import pytest

os.environ["ORT_DISABLE_TELEMETRY"] = "1"


@pytest.fixture(scope="session")
def shared_data():
    """Real models and COCO photos, which are not part of the repository."""
    folder = Path(os.environ.get("TRTSERVE_TEST_DATA", Path(__file__).parents[2] / "shared" / "data"))
    if not (folder / "models").is_dir():
        pytest.skip("needs real models and COCO photos: set TRTSERVE_TEST_DATA")
    return folder


@pytest.fixture(scope="session")
def scenes(tmp_path_factory):
    """A folder of 600 demo scenes. Tests must not change it."""
    from service.demo.scenes import write_scenes

    folder = tmp_path_factory.mktemp("scenes")
    write_scenes(folder, 600)
    return folder
