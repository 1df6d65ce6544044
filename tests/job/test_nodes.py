"""A job on two nodes, which are two network namespaces joined by one link."""

import os
import shutil
import subprocess

import psutil
import pytest
import torch
from safetensors.torch import load_file

from tests.support.commands import ROOT, SMALL, finish, run, start, wait_until
from tests.support.jobs import BRIEF, run_job

JOB = ["quickstart", *BRIEF, *SMALL, "train.steps=4", "output_dir=nodes"]


def ip(command):
    return subprocess.run(["ip", *command.split()], capture_output=True, timeout=30).returncode


@pytest.fixture
def nodes(tmp_path):
    names, processes = [f"fsdpdp{os.getpid()}n{n}" for n in range(2)], []
    if not shutil.which("ip") or ip(f"netns add {names[0]}"):
        pytest.skip("network namespaces need root and iproute2")

    def launch(ranks, *overrides):
        for number, name in enumerate(names):
            settings = ["GLOO_SOCKET_IFNAME=wire", "CUDA_VISIBLE_DEVICES="]
            settings += [f"FSDP_DP_TIMEOUT={120 if ranks > 1 else 20}"]
            script = [ROOT / "launch/multi_node.sh", 2, "10.78.0.1:29400", *JOB, *overrides]
            script += [f"nproc={ranks}", f"--address=10.78.0.{number + 1}"]
            command = ["ip", "netns", "exec", name, "env", *settings, *script]
            processes.append(start(command, tmp_path))
        return names, processes

    try:
        assert not ip(f"netns add {names[1]}")
        assert not ip(f"link add wire netns {names[0]} type veth peer name wire netns {names[1]}")
        for number, name in enumerate(names):
            assert not ip(f"-n {name} address add 10.78.0.{number + 1}/24 dev wire")
            assert not ip(f"-n {name} link set lo up") + ip(f"-n {name} link set wire up")
        yield launch
    finally:
        for process in processes:
            process.kill()  # its ranks follow
            process.communicate()
        for name in names:
            ip(f"netns del {name}")


@pytest.mark.slow
def test_hsdp_on_two_nodes_gives_the_weights_of_one(pool, nodes, tmp_path):
    _, processes = nodes(2, "parallel.strategy=hsdp")
    statuses, outputs = zip(*map(finish, processes), strict=True)
    assert statuses == (0, 0), outputs
    assert "on 4 x cpu, hsdp" in "".join(outputs)
    pool.run(1, run_job, tmp_path, *JOB, "output_dir=one")
    weights = (load_file(tmp_path / name / "model/model.safetensors") for name in ("nodes", "one"))
    torch.testing.assert_close(*weights, atol=1e-4, rtol=0)


@pytest.mark.slow
def test_a_node_that_is_cut_off_ends_the_job_on_both(nodes, tmp_path):
    names, processes = nodes(1, "train.steps=100000")
    metrics = tmp_path / "nodes/metrics.jsonl"
    wait_until(lambda: metrics.exists() and metrics.stat().st_size > 500, processes[0])
    ranks = [rank for process in processes for rank in psutil.Process(process.pid).children()]
    assert not ip(f"-n {names[1]} link set wire down")
    for status, output in map(finish, processes):
        assert status != 0
        assert output.count("fsdp-dp: ") == 1, output
        assert "another rank" in output
    assert not [rank for rank in ranks if rank.is_running() and rank.status() != "zombie"]
    assert not (tmp_path / "nodes/privacy.json").exists()


def test_the_slurm_script_starts_one_launcher_a_node(tmp_path, monkeypatch):
    for name, body in [
        ("scontrol", "printf 'node7\\nnode8\\n'"),
        ("srun", 'echo "$@"'),
    ]:
        (tmp_path / name).write_text(f"#!/bin/sh\n{body}\n")
        (tmp_path / name).chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path), prepend=os.pathsep)
    slurm = {"SUBMIT_DIR": ROOT, "JOB_ID": 31234, "JOB_NODELIST": "node[7-8]", "JOB_NUM_NODES": 2}
    for name, value in slurm.items():
        monkeypatch.setenv(f"SLURM_{name}", str(value))
    output = run([shutil.copy(ROOT / "launch/slurm.sh", tmp_path), "t5", "data.path=$a"], tmp_path)
    launcher = f"{ROOT}/launch/multi_node.sh 2 node7:21234"
    assert output == f"--kill-on-bad-exit=1 {launcher} t5 data.path=$a --job=31234\n"
