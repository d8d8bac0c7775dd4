"""The Triton kernel without a GPU: interpreted against PyTorch's layers, and compiled for an H100.

Triton chooses between the two when it is imported, so each check runs this file in a Python of its own.
"""

import os
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path
from unittest.mock import patch

import pytest
import torch
from numpy.testing import assert_allclose
from torch import nn
from torch.testing import assert_close
from zoo import series

import winordx as wx
from winordx.engines.cells import Cell, state_sizes
from winordx.engines.recurrent import TritonCell

needs_triton = pytest.mark.skipif(not find_spec("triton"), reason="needs Triton, which is for Linux")


def in_new_python(check, **environment):
    command = [sys.executable, "-W", "error::UserWarning", __file__, check.__name__]
    done = subprocess.run(command, env=os.environ | environment, capture_output=True, text=True)
    assert done.returncode == 0 and done.stdout.endswith("checked\n"), done.stdout + done.stderr


def as_if_on_cuda():
    """The interpreter takes CPU tensors. The probe's float64 twin is still turned away."""

    def unsuitable(layer):
        reason = genuine(layer)
        return None if reason == "the model is not on a CUDA device" else reason

    genuine = TritonCell.unsuitable
    return patch.object(TritonCell, "unsuitable", unsuitable)


def explain(model, compile=True):
    return wx.WinIT(model, generator="carry", window=3, compile=compile).attribute(series(2, 5), lengths=[5, 3])


def follows(layer):
    """From a shared state, over more than one tile each way, while rows drop off the end."""
    state = tuple(torch.randn(levels, 45, units) for levels, units in state_sizes(layer))
    cell, reference = TritonCell(layer), Cell(layer)
    cell.load(state, repeat=3)
    reference.load(state, repeat=3)
    for rows in (132, 130, 1):
        x = torch.randn(layer.input_size, rows).T * torch.logspace(-2, 1, rows)[:, None]  # not contiguous
        output, new_state = cell.step(x)
        assert_close((output, new_state), reference.step(x), atol=1e-5, rtol=0)
        for part in (output, *new_state):
            part.fill_(torch.nan)  # as a model with an in-place layer would


def check_interpreted():
    from winordx.engines import triton_kernel

    with torch.no_grad():
        for layer in [
            nn.GRU(19, 37),
            nn.LSTM(19, 37),
            nn.GRU(1, 5, 2, bias=False),
            nn.LSTM(3, 32, 2),
            nn.GRUCell(3, 4),
        ]:
            follows(layer)

        layer = nn.GRUCell(2, 4)
        packed = triton_kernel.pack(list(layer.parameters()))
        layer.weight_ih *= 1e-9  # inputs far beyond float16's range
        x, h = 1e9 * torch.randn(3, 2), torch.randn(3, 4)
        assert_close(triton_kernel.fused_step(x, [h], triton_kernel.pack(list(layer.parameters())))[0], layer(x, h))
        for wrong in [(x[:, :1], [h]), (x, [h[:2]]), (x, [h, h]), (x.double(), [h])]:
            with pytest.raises(ValueError, match=r"do not fit|float32"):
                triton_kernel.fused_step(*wrong, packed)

    def slightly_off(*arguments):
        return tuple(part.half().float() for part in genuine_step(*arguments))

    genuine_step = triton_kernel.fused_step
    with as_if_on_cuda():
        for model in [wx.models.GRUClassifier(3, hidden=6), wx.models.LSTMClassifier(3, hidden=6)]:
            exp, expected = explain(model), explain(model, compile=False)
            assert exp.meta["route"] == "resume-triton", exp.meta["skipped"]
            assert_allclose(exp.by_lag, expected.by_lag, atol=1e-6)

        faults = {"does not reproduce": slightly_off, "no ptxas": RuntimeError("no ptxas")}
        for reason, fault in faults.items():
            with patch.object(triton_kernel, "fused_step", side_effect=fault):
                exp = explain(model)
            assert exp.meta["engine"] == "resume" and reason in exp.meta["skipped"]["resume-triton"]
            assert_allclose(exp.by_lag, expected.by_lag, atol=1e-6)


def check_compiled():
    import triton
    from triton.backends.compiler import GPUTarget
    from triton.compiler import ASTSource

    from winordx.engines.triton_kernel import OPTIONS, step_kernel

    for is_lstm in (False, True):
        constants = {"FEATURES": 39, "UNITS": 200, "IS_LSTM": is_lstm}
        types = dict.fromkeys(step_kernel.arg_names, "*fp32") | {"rows": "i32", "repeat": "i32"}
        aligned = {(index,): [["tt.divisibility", 16]] for index in range(step_kernel.arg_names.index("rows"))}
        source = ASTSource(step_kernel, types | dict.fromkeys(constants, "constexpr"), constants, aligned)
        kernel = triton.compile(source, target=GPUTarget("cuda", 90, 32), options=OPTIONS)
        assert "wgmma.mma_async" in kernel.asm["ptx"]  # the products go to the matrix units

        binary = Path(os.environ["TRITON_CACHE_DIR"], "step.cubin")
        binary.write_bytes(kernel.asm["cubin"])
        usage = subprocess.check_output(
            [triton.knobs.nvidia.cuobjdump.path, "--dump-resource-usage", binary], text=True
        )
        assert " STACK:0 " in usage, usage  # and the sums stay in registers


@needs_triton
def test_the_interpreted_kernel_is_right_and_a_wrong_one_is_refused():
    in_new_python(check_interpreted, TRITON_INTERPRET="1")


@needs_triton
@pytest.mark.long
def test_the_kernel_compiles_for_an_h100(tmp_path):
    in_new_python(check_compiled, TRITON_INTERPRET="0", TRITON_CACHE_DIR=str(tmp_path))


def test_on_the_cpu_the_route_is_skipped_with_its_reason():
    skipped = explain(wx.models.GRUClassifier(3, hidden=6)).meta["skipped"]
    assert skipped["resume-triton"] == "the model is not on a CUDA device"


def test_a_triton_that_cannot_be_imported_costs_only_speed(monkeypatch):
    monkeypatch.setitem(sys.modules, "triton", None)
    monkeypatch.delitem(sys.modules, "winordx.engines.triton_kernel", raising=False)
    with as_if_on_cuda():
        exp = explain(wx.models.GRUClassifier(3, hidden=6))
    assert exp.meta["engine"] == "resume" and "Triton could not be loaded" in exp.meta["skipped"]["resume-triton"]


if __name__ == "__main__":
    torch.manual_seed(0)
    globals()[sys.argv[1]]()
    print("checked")
