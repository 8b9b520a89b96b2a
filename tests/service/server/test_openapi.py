import os
import subprocess
import sys

import pytest

from tests.servers import TOKEN, Server


def test_schemathesis_finds_no_server_error(store, tmp_path):
    pytest.importorskip("schemathesis", reason="needs the integration extra")
    engine = store.model("demo").engine
    (tmp_path / "schemathesis.toml").write_text(
        f"""
[[operations]]
include-path-regex = "detect|infer|custom|defaults|activate|rollback"
parameters = {{ "path.name" = "demo", "path.model" = "demo" }}

[[operations]]
include-path-regex = "report"
parameters = {{ "path.id" = "{engine}" }}

[[operations]]
include-name = "DELETE /admin/models/{{name}}"
parameters = {{ "path.name" = "absent" }}
"""
    )
    with Server(store.root, workers=1) as server:
        command = [sys.executable, "-c", "from schemathesis.cli import schemathesis; schemathesis()", "run"]
        command += [f"{server.url}/openapi.json", "--header", f"Authorization: Bearer {TOKEN}", "--seed", "1"]
        command += ["--checks", "not_a_server_error", "--max-examples", "15", "--phases", "coverage,fuzzing"]
        run = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, env=os.environ | {"NO_PROXY": "*"})
        assert run.returncode == 0, run.stdout + run.stderr
        assert server.metric("trtserve_requests_total") > 300
        assert "Traceback" not in server.output()
