import os
import subprocess
import sys
from pathlib import Path

import pytest

SUITE = {
    "test_tool.py": "import pytest\ndef test_it(): pytest.skip('no browser')",
    "test_module.py": "import pytest\npytest.importorskip('not_installed')",
    "test_card.py": "import pytest\n@pytest.mark.gpu\ndef test_it(): pytest.skip('no card')",
}


@pytest.mark.parametrize(("ci", "summary"), [("true", "1 failed, 1 skipped, 1 error"), ("", "3 skipped")])
def test_only_gpu_tests_may_skip_in_ci(tmp_path, ci, summary):
    for name, source in SUITE.items():
        (tmp_path / name).write_text(source)
    arguments = ["-p", "tests.skips", "-o", "markers=gpu", "--continue-on-collection-errors"]
    variables = {"CI": ci, "PYTHONPATH": str(Path(__file__).parents[1]), "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    run = subprocess.run(
        [sys.executable, "-m", "pytest", *arguments], cwd=tmp_path, env=os.environ | variables, capture_output=True
    )
    assert f"= {summary} in " in run.stdout.decode()
