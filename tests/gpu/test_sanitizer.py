import shutil
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.gpu

KERNELS = "regex=^(audit|index_blocks|decode_blocks|filter|suppress|write_shapes|planar_.*|tiled_.*)$"
FILES = ("nms_kernel", "shape_kernels", "letterbox_kernel", "jpeg_kernels", "damaged_jpegs")
# One case per path through the kernels: racecheck is some hundred times slower than a plain run.
CASES = (
    "(crowd and 25200) or (random and 1000) or hwc8 or places or best_score or grey_level or every_image_form"
    " or damaged_headers or fuzzed or rounds or whole_photo"
)


@pytest.mark.parametrize(("tool", "clean"), [("memcheck", "SUMMARY: 0 errors"), ("racecheck", "SUMMARY: 0 hazards")])
def test_compute_sanitizer_finds_nothing_in_our_kernels(tool, clean):
    if not shutil.which("compute-sanitizer"):
        pytest.skip("needs compute-sanitizer, from the CUDA toolkit")
    files = [str(Path(__file__).with_name(f"test_{name}.py")) for name in FILES]
    sanitizer = ["compute-sanitizer", "--tool", tool, "--kernel-name", KERNELS, "--error-exitcode", "9"]
    tests = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", *files, "-k", CASES]
    result = subprocess.run([*sanitizer, *tests], capture_output=True, text=True, timeout=600)
    # The first finding is the cause. After it every test fails, since the context is lost.
    first = result.stdout[result.stdout.find("========= ", len("========= COMPUTE-SANITIZER")) :][:3000]
    assert result.returncode == 0, first + result.stdout[-1000:] + result.stderr[-1000:]
    assert " passed" in result.stdout
    assert clean in result.stdout
