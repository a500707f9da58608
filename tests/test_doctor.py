"""The doctor passes the real kernels, names a broken one, and never passes what it did not run."""

import importlib
import pkgutil
import re
import sys
from types import SimpleNamespace

import pytest
import torch

from lightning_fp8 import doctor
from lightning_fp8.doctor import compare, machine, runner, speed
from lightning_fp8.kernels import devices

on_kernels = pytest.mark.routes("interpreted", "cuda")
FP16_CHECKS = ["fp16 cast", "fp16 segment amax", "fp16 rescale"]


def marked(verdict, output):
    return re.findall(rf"^  (\S.*?)  +{verdict}\b", output, re.MULTILINE)


@pytest.fixture
def gpu():
    return importlib.import_module("lightning_fp8.kernels.gpu")


@pytest.fixture
def only(monkeypatch):
    """Leaves out the other checks and the timing, which are slow in the interpreter."""

    def keep(*names):
        checks = {name: runner.all_checks()[name] for name in names}
        monkeypatch.setattr(runner, "all_checks", lambda with_fp8=True: checks)
        monkeypatch.setattr(speed, "time_linear", lambda device: ("Timed", {}))

    return keep


@on_kernels
def test_the_real_kernels_pass_and_none_is_left_out(device, gpu, monkeypatch, capsys):
    modules = [
        importlib.import_module(f"{gpu.__name__}.{found.name}")
        for found in pkgutil.iter_modules(gpu.__path__)
    ]
    entries = [(gpu, name) for name in gpu.__all__] + [(torch.nn.functional, "scaled_mm")]
    entries += [(gpu.fp16, name) for name in ("saturate", "segment_amax", "rescale")]
    entries += [
        (kernel, "run")
        for module in modules
        for name, kernel in vars(module).items()
        if name.endswith("_kernel")
    ]
    assert len(entries) >= 24
    unused = set(entries)

    def watch(owner, name):
        original = getattr(owner, name)

        def watched(*args, **options):
            unused.discard((owner, name))
            return original(*args, **options)

        monkeypatch.setattr(owner, name, watched)

    for entry in entries:
        watch(*entry)
    # The timing runs kernels without comparing them, so it must not count.
    monkeypatch.setattr(speed, "time_linear", lambda device: ("Timed", {}))
    assert doctor.run(device) == 0, capsys.readouterr().out
    output = capsys.readouterr().out
    assert marked("ok", output) == list(runner.all_checks())
    assert output.endswith("Timed\n\nEvery kernel matches its twin.\n")
    assert not unused


def spoil(result):
    """Makes the first value of the last tensor wrong."""
    results = result if isinstance(result, tuple) else (result,)
    tensor = [each for each in results if each is not None][-1]
    tensor = tensor.view(torch.uint8) if tensor.element_size() == 1 else tensor
    tensor[(0,) * tensor.ndim] += 100
    return result


@on_kernels
@pytest.mark.parametrize(
    ("function", "check"),
    [
        ("amax", "amax"),
        ("cast", "cast, 1x128"),
        ("cast", "cast, delayed"),
        ("cast", "fused cast, row"),
        ("transpose", "transpose"),
        ("matmul", "product, row by row"),
        ("norm_statistics", "norm statistics"),
        ("norm_backward", "norm backward"),
        ("cast_activation_gradients", "activation backward, 128x128"),
        ("rotate", "rotary embedding"),
    ],
)
def test_a_wrong_kernel_is_named(device, gpu, only, monkeypatch, capsys, function, check):
    only(check, "fp16 segment amax")
    right = getattr(gpu, function)
    monkeypatch.setattr(gpu, function, lambda *args: spoil(right(*args)))
    assert doctor.run(device) == 1
    output = capsys.readouterr().out
    assert (marked("FAILED", output), marked("ok", output)) == ([check], ["fp16 segment amax"])
    assert "Error" not in output  # a mismatch, and not a crash
    assert "Timed" not in output


def crash(*args, **options):
    raise RuntimeError("an illegal memory access")


@on_kernels
def test_a_crash_does_not_hide_the_other_kernels(device, gpu, only, monkeypatch, capsys):
    only("amax", "transpose")
    monkeypatch.setattr(gpu, "amax", crash)
    assert doctor.run(device) == 1
    output = capsys.readouterr().out
    assert (marked("FAILED", output), marked("ok", output)) == (["amax"], ["transpose"])
    assert "on 128x256 bfloat16\n      RuntimeError: an illegal memory access" in output


def test_a_new_process_takes_over_from_one_that_lost_its_device(monkeypatch, capfd):
    monkeypatch.setenv("TRITON_INTERPRET", "1")
    monkeypatch.setattr(runner, "all_checks", lambda: {"amax": crash, "transpose": crash})
    monkeypatch.setattr(torch, "ones", crash)
    assert not runner.run_checks(torch.device("cpu"), ["amax", "transpose"])
    output = capfd.readouterr().out
    assert (marked("FAILED", output), marked("ok", output)) == (["amax"], ["transpose"])


@pytest.mark.routes("interpreted")
@pytest.mark.parametrize(("capability", "code"), [((8, 9), 0), ((9, 0), 1)])
def test_only_sm_89_may_round_twice(only, monkeypatch, capability, code):
    from triton.runtime import interpreter

    convert = interpreter._convert_float

    def through_fp16(array, source, target, rounding):
        array = array.view("f4").astype("f2").astype("f4") if target.is_fp8() else array
        return convert(array, source, target, rounding)

    only("cast, tensor", "fused cast, tensor")
    monkeypatch.setattr(interpreter, "_convert_float", through_fp16)
    monkeypatch.setattr(devices, "capability", lambda device: capability)
    assert doctor.run("cpu") == code


@pytest.mark.parametrize(("count", "wrong"), [(1, 1.25), (1, -1), (1, torch.nan), (30, 1.125)])
def test_sm_89_is_excused_no_more_than_that(monkeypatch, count, wrong):
    monkeypatch.setattr(devices, "capability", lambda device: (8, 9))
    got, true = torch.ones(2, 10, 100)
    got[0, :count] = wrong
    pair = [(each.to(torch.float8_e4m3fn), torch.ones(1, 1)) for each in (got, true)]
    with pytest.raises(AssertionError, match="bytes differ"):
        compare.layouts(*pair, "tensor")


def test_a_cpu_has_no_kernels_to_check(monkeypatch, capsys):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    assert doctor.run() == 0
    output = capsys.readouterr().out
    assert torch.__version__.split("+")[0] in output
    assert "no fp8 kernels to check" in output
    assert "H100" in output
    assert not marked("ok", output)
    assert output.count("emulated in PyTorch") == 4
    assert output.count("the speed of bf16") == 5
    assert output.endswith("No kernel was checked.\n")


@pytest.mark.routes("interpreted")
def test_a_gpu_without_fp8_still_has_its_fp16_kernels_checked(monkeypatch, capsys):
    monkeypatch.setattr(machine, "why_no_fp8", lambda device: "Too old.")
    monkeypatch.setattr(speed, "time_linear", lambda device: ("Timed", {}))
    assert doctor.run("cpu") == 0
    output = capsys.readouterr().out
    assert marked("ok", output) == FP16_CHECKS
    assert "Every kernel" not in output


@pytest.mark.parametrize(
    ("capability", "cuda", "expected"),
    [
        ((9, 0), "13.0", "blockwise +Triton casts, cuBLAS products"),
        ((9, 0), "12.8", "blockwise +Triton casts, Triton products"),
        ((8, 9), "13.0", "rowwise +Triton casts, torch's rowwise products"),
        ((7, 5), "13.0", r"only with emulate=True.*no fp8 kernels to check.*capability 7\.5"),
    ],
)
def test_what_each_gpu_runs(monkeypatch, capsys, capability, cuda, expected):
    card = SimpleNamespace(
        name="Card", total_memory=2**33, major=capability[0], minor=capability[1]
    )
    for name, value in {
        "is_available": True,
        "device_count": 2,
        "current_device": 1,
        "get_device_properties": card,
        "device": torch.cuda.device(-1),
    }.items():
        monkeypatch.setattr(torch.cuda, name, lambda *args, value=value: value)
    for name in ("runs_kernels", "runs_triton", "cublas_has_fine_scaling"):
        monkeypatch.setattr(devices, name, getattr(devices, name).__wrapped__)
    monkeypatch.setattr(devices, "capability", lambda device: capability)
    monkeypatch.setattr(torch.version, "cuda", cuda)
    monkeypatch.setattr(runner, "check", lambda device, with_fp8: True)
    monkeypatch.setattr(speed, "time_linear", lambda device: ("Timed", {}))
    assert doctor.run() == 0
    output = capsys.readouterr().out
    assert "cuda:1 (Card, 8 GiB, compute capability" in output
    assert re.search(expected, output, re.DOTALL)
    assert ("Timed" in output) == (capability >= (8, 9))


def test_kernels_that_cannot_be_imported_are_a_failure(monkeypatch, capsys):
    monkeypatch.setattr(devices, "runs_triton", lambda device: True)
    monkeypatch.delattr(doctor, "fp16_checks", raising=False)
    monkeypatch.setitem(sys.modules, "lightning_fp8.doctor.fp16_checks", None)
    assert doctor.run("cpu") == 1
    assert "FAILED to import the kernels" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("error", "code", "message"),
    [(torch.OutOfMemoryError, 0, "Not timed"), (RuntimeError, 1, "FAILED to run a linear")],
)
def test_a_full_device_is_not_a_failure_but_a_crash_is(monkeypatch, capsys, error, code, message):
    def fail(*args):
        raise error

    monkeypatch.setattr(speed, "milliseconds", fail)
    assert doctor.run("cpu") == code
    assert message in capsys.readouterr().out


@pytest.mark.parametrize("name", ["gpu", "cuda:99", "meta", ""])
def test_a_bad_device_is_a_short_error(capsys, name):
    assert doctor.run(name) == 2
    output, error = capsys.readouterr()
    assert not output
    assert re.fullmatch(f"Cannot check device '{name}'.* Choose from cpu.*\n", error)
