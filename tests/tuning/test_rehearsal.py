import os

import pytest

from glmpatch.ops import OPS
from glmpatch.tuning.rehearsal import rehearse, spread


@pytest.mark.timeout(900)
def test_a_sample_of_every_op_compiles_for_sm_100_after_a_workers_imports(capfd):
    assert rehearse(100, sample=1) == []
    said = capfd.readouterr().err
    for op in OPS:
        assert f"{op}: 1 of 1 candidates compile for sm_100" in said, said


def test_a_process_that_cannot_start_is_a_failure_with_its_cause(tmp_path):
    (tmp_path / "vllm.py").write_text("raise ImportError('libcudart is missing')")
    environment = os.environ | {"PYTHONPATH": str(tmp_path), "GLMPATCH": "off"}
    (failure,) = rehearse(100, 1, environment)
    assert "libcudart is missing" in failure


@pytest.mark.parametrize(
    ("sample", "expected"), [(0, "abcdef"), (1, "a"), (3, "ace"), (9, "abcdef")]
)
def test_a_sample_is_spread_evenly(sample, expected):
    assert "".join(spread("abcdef", sample)) == expected
