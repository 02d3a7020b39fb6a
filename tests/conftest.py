import os

import pytest


@pytest.fixture
def nvidia_smi(tmp_path, monkeypatch):
    """`nvidia_smi(figures)` stands in for the program. Its GPUs are named by their number."""
    program = tmp_path / "nvidia-smi"
    monkeypatch.setenv("PATH", f"{tmp_path}{os.pathsep}{os.environ['PATH']}")
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)

    def report(figures):
        program.write_text(
            f'#!/bin/sh\ncase $2 in *=name) echo "${{1#--id=}}";; *) echo "{figures}";; esac\n'
        )
        program.chmod(0o755)

    return report
