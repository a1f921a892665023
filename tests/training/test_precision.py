"""The precision that each kind of hardware gets, with a stand-in for the GPU, and torch's setting for it."""

import pytest
import torch

from raygnn.training.precision import full_float32, use_precision

BACKENDS = torch.backends.cuda.matmul, torch.backends.mkldnn.matmul


def settings():
    try:
        for_all = torch.get_float32_matmul_precision()
    except RuntimeError:
        for_all = "mixed"
    return [for_all, *(backend.fp32_precision for backend in BACKENDS)]


@pytest.fixture(autouse=True)
def torchs_defaults_afterwards():
    yield
    torch.set_float32_matmul_precision("highest")
    for backend in (torch.backends, *BACKENDS):
        backend.fp32_precision = "none"


@pytest.mark.parametrize("wanted", ["fp32", "tf32", "bf16"])
@pytest.mark.parametrize(("capability", "has_them"), [((7, 5), False), ((8, 0), True)], ids=["T4", "A100"])
def test_a_gpu_gets_only_what_it_has_instructions_for(monkeypatch, wanted, capability, has_them):
    monkeypatch.setattr(torch.cuda, "get_device_capability", {torch.device("cuda", 1): capability}.get)
    expected = wanted if has_them else "fp32"
    torch.backends.cuda.matmul.allow_tf32 = expected != "tf32"
    assert use_precision(wanted, torch.device("cuda", 1)) == expected
    assert torch.backends.cuda.matmul.allow_tf32 == (expected == "tf32")


@pytest.mark.parametrize(
    "choose",
    [
        lambda: None,
        lambda: torch.set_float32_matmul_precision("medium"),
        lambda: setattr(torch.backends.cuda.matmul, "allow_tf32", True),
        lambda: setattr(torch.backends.cuda.matmul, "fp32_precision", "tf32"),
        lambda: setattr(torch.backends, "fp32_precision", "tf32"),
    ],
)
def test_the_setting_is_restored_whichever_way_it_was_made(choose):
    choose()
    before = settings()
    with full_float32():
        assert settings() == ["highest", "ieee", "ieee"]
        torch.backends.cuda.matmul.allow_tf32 = True
    assert settings() == before
