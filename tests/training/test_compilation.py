from types import SimpleNamespace

import pytest
import torch

from hgr_lightning.training.compilation import configure_compilation


def double_tensor(tensor):
    return 2 * tensor


def configure_module(setting, use_cuda_graph=True, first_step=0):
    module = SimpleNamespace(compute_losses=double_tensor, use_cuda_graph=use_cuda_graph)
    configure_compilation(module, setting, 50_000 - first_step)
    return module


@pytest.fixture(autouse=True)
def raise_compilation_errors():
    with torch._dynamo.config.patch(suppress_errors=False):
        yield
    torch.compiler.reset()


def test_auto_compiles_only_long_fit_with_cuda_graph():
    assert configure_module("auto").compute_losses is not double_tensor
    assert configure_module("auto", use_cuda_graph=False).compute_losses is double_tensor
    assert configure_module("auto", first_step=49_000).compute_losses is double_tensor
    assert configure_module(False).compute_losses is double_tensor
    assert configure_module(True, use_cuda_graph=False, first_step=49_000).compute_losses is not double_tensor


def test_missing_compiler_raises_only_when_compile_is_true(monkeypatch):
    monkeypatch.setattr("torch._inductor.config.cpp.cxx", ("no-such-compiler",))
    with pytest.raises(Exception, match="compiler"):
        configure_module(True).compute_losses(torch.ones(2))
    assert configure_module("auto").compute_losses(torch.ones(2)).tolist() == [2, 2]
