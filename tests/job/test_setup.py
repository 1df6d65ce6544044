"""launch/setup.sh, with an interpreter that installs nothing."""

import os
import shutil
import subprocess

from tests.support.commands import ROOT


def test_it_installs_the_test_tools_on_request_and_again_after_any_other_install(tmp_path):
    shutil.copytree(ROOT / "launch", tmp_path / "launch")
    (programs := tmp_path / ".venv/bin").mkdir(parents=True)
    log = tmp_path / "log"
    for name in "python", "python3", "pip":
        (programs / name).write_text(f'#!/bin/sh\necho "$@" >>"{log}"\n')
        (programs / name).chmod(0o755)

    def installs(script, requirements):
        (tmp_path / "pyproject.toml").write_text(requirements)
        log.write_text("")
        environment = {"PATH": f"{programs}:{os.environ['PATH']}"}
        subprocess.run([tmp_path / "launch" / script], env=environment, check=True, timeout=30)
        return "--editable" in log.read_text(), ",dev]" in log.read_text()

    assert installs("train.sh", "first") == (True, False)
    assert installs("test.sh", "first") == (True, True)
    assert installs("train.sh", "first") == installs("test.sh", "first") == (False, False)
    assert installs("train.sh", "second") == (True, False)
    assert installs("test.sh", "first") == (True, True)
