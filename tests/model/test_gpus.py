"""A GPU that cannot be used is refused by name. Stand-ins answer for torch.cuda and nvidia-smi."""

from importlib.util import find_spec

import pytest
import torch

from nybble import LLM, NybbleError
from nybble_model import gpus
from nybble_model.backends import count_gpus, pick_device, triton_backend
from nybble_model.compute import ComputeConfig
from nybble_model.out_of_memory import explaining

needs_triton = pytest.mark.skipif(find_spec("triton") is None, reason="Triton is not installed")


@pytest.fixture
def machine(tmp_path, monkeypatch):
    """A folder that is both PATH and /dev, on a machine where torch finds no GPU."""
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(gpus, "_DEVICE_FILES", tmp_path)
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    return tmp_path


def install_nvidia_smi(folder, script):
    (folder / "nvidia-smi").write_text(f"#!/bin/sh\n{script}\n")
    (folder / "nvidia-smi").chmod(0o755)


@pytest.mark.parametrize(("cuda", "reason"), [("13.0", "driver for CUDA 13.0.*580"), (None, "built without CUDA")])
def test_a_gpu_that_torch_cannot_use_is_refused_unless_the_cpu_is_asked_for(machine, monkeypatch, cuda, reason):
    install_nvidia_smi(machine, "echo 'NVIDIA L4, 535.104.05'")
    monkeypatch.setattr(torch.version, "cuda", cuda)
    message = f"NVIDIA L4, driver 535.104.05.*{reason}.*--device cpu"
    with pytest.raises(NybbleError, match=message):
        count_gpus(ComputeConfig())
    with pytest.raises(NybbleError, match=message):
        pick_device("auto")
    assert count_gpus(ComputeConfig(device="cpu")) == count_gpus(ComputeConfig(backend="cpu")) == 0
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert pick_device("auto").type == "cpu"


def test_a_driver_without_a_card_is_no_gpu_but_a_card_with_a_broken_driver_is(machine):
    install_nvidia_smi(machine, "echo 'No devices were found'; exit 6")
    (machine / "nvidiactl").touch()
    assert pick_device("auto").type == "cpu"
    (machine / "nvidia0").touch()
    with pytest.raises(NybbleError, match="has a GPU .*nvidia0"):
        pick_device("auto")


@pytest.fixture
def card(monkeypatch):
    def install(name, capability):
        monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
        monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
        monkeypatch.setattr(torch.cuda, "current_device", lambda: 0)
        monkeypatch.setattr(torch.cuda, "get_device_name", lambda _: name)
        monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: capability)

    return install


@needs_triton
def test_a_card_below_sm_80_is_refused_wherever_triton_would_run(tiny, card):
    card("Tesla T4", (7, 5))
    message = r"Tesla T4 \(cuda:0\) has compute capability 7.5.*need 8.0"
    with pytest.raises(NybbleError, match=message):
        LLM(tiny)
    with pytest.raises(NybbleError, match=message):  # as `doctor` and `quantize_module` make it
        triton_backend(torch.device("cuda", 0), torch.float16, int8=False)


def test_a_card_that_runs_no_kernel_is_refused(card, monkeypatch):
    def fail(*args, **kwargs):
        raise RuntimeError("CUDA error: no kernel image is available for execution on the device\nSearch for it")

    card("NVIDIA B200", (10, 0))
    monkeypatch.setattr(torch, "ones", fail)
    with pytest.raises(NybbleError, match="cannot run on NVIDIA B200 .*no kernel image.*--device cpu"):
        pick_device("auto")


def test_a_kernel_too_large_for_the_card_is_not_blamed_on_the_model():
    class OutOfResources(Exception):  # Triton's, which this process must not import
        pass

    with pytest.raises(NybbleError, match="more shared memory.*doctor --tune"), explaining("No memory", "Lower it."):
        raise OutOfResources("out of resource: shared memory, Required: 131072, Hardware limit: 101376")
