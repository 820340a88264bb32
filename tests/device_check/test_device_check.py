"""`python -m fastai_accum --check` passes here, and fails where something is wrong."""

import pytest
import torch

from fastai_accum import MicroBatch, demo
from fastai_accum.device_check import report, runs

pytestmark = pytest.mark.slow


@pytest.mark.long
def test_every_row_passes(capsys):
    with pytest.raises(SystemExit) as exit:
        demo.main(["--check"])
    table = capsys.readouterr().out
    assert exit.value.code == 0 and table.count("| ok ") == 12 and f"torch {torch.__version__.split('+')[0]}" in table


def test_a_wrong_update_and_a_run_that_starts_again_are_reported(capsys, monkeypatch):
    monkeypatch.delitem(report.JOBS, "language model")
    monkeypatch.setattr(report, "MicroBatch", lambda size: MicroBatch(size, exact=False))
    monkeypatch.setattr(runs, "Resumable", lambda *_, **__: runs.Callback())
    assert not report.check_device(8)
    results = [line.split("|")[-2].strip() for line in capsys.readouterr().out.splitlines() if "| float32" in line]
    assert results[:3] == ["", "FAILED: not exact", "ok"] and "started again" in results[3]
