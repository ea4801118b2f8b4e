"""`launch/detect_extra.sh`, with a mock `nvidia-smi` and a mock root file system."""

import shutil
import subprocess
from pathlib import Path

import pytest
from jax._src import hardware_utils

SCRIPT = Path(__file__).parents[1] / "launch/detect_extra.sh"
GOOGLE_VENDOR_ID = "0x1ae0"


def add_pci_device(root, vendor_id, device_id):
    directory = root / f"sys/bus/pci/devices/{vendor_id}:{device_id}.0"
    directory.mkdir(parents=True)
    (directory / "vendor").write_text(f"{vendor_id}\n")
    (directory / "device").write_text(f"{device_id}\n")


def add_device_file(root, name):
    path = root / "dev" / name
    path.parent.mkdir(parents=True, exist_ok=True)
    path.touch()


def add_nvidia_smi(root, output, exit_code=0):
    path = root / "nvidia-smi"
    path.write_text(
        "#!/bin/sh\n"
        '[ "$*" = "--query-gpu=driver_version,compute_cap --format=csv,noheader" ] || exit 2\n'
        f"echo '{output}'\nexit {exit_code}\n"
    )
    path.chmod(0o755)


def run_script(root):
    """Returns stdout and stderr. `PATH` contains no program other than the mock `nvidia-smi`."""
    result = subprocess.run(
        [shutil.which("bash"), SCRIPT, root], env={"PATH": str(root)}, capture_output=True, text=True, check=True
    )
    return result.stdout, result.stderr


def test_cpu_only_machine_prints_nothing(tmp_path):
    assert run_script(tmp_path) == ("", "")


@pytest.mark.parametrize("device_id", hardware_utils._TPU_PCI_DEVICE_IDS)
def test_every_tpu_pci_id_in_jax_selects_tpu(tmp_path, device_id):
    add_pci_device(tmp_path, GOOGLE_VENDOR_ID, "0x001f")
    add_pci_device(tmp_path, GOOGLE_VENDOR_ID, device_id)
    assert run_script(tmp_path) == ("tpu\n", "")


def test_tpu_device_file_selects_tpu(tmp_path):
    add_device_file(tmp_path, "accel0")
    assert run_script(tmp_path) == ("tpu\n", "")


def test_other_devices_do_not_select_tpu(tmp_path):
    for name in ("vfio/vfio", "vfio/0", "accel/accel0"):
        add_device_file(tmp_path, name)
    add_pci_device(tmp_path, GOOGLE_VENDOR_ID, "0x0042")  # Google's virtual NIC.
    add_pci_device(tmp_path, "0x8086", "0x0063")  # A TPU's device ID under another vendor ID.
    assert run_script(tmp_path) == ("", "")


@pytest.mark.parametrize(
    ("gpus", "expected_extra"),
    [
        ("580.65.06, 7.5", "cuda13"),
        ("610.57, 12.0", "cuda13"),
        ("575.57.08, 9.0", "cuda"),
        ("580.65.06, 7.0", "cuda"),
        ("525.60.13, 5.2", "cuda"),
        ("580.65.06, 9.0\n580.65.06, 6.1", "cuda"),
        ("580.65.06, 6.1\n580.65.06, 9.0", "cuda"),
        ("580.65.06, 5.0\n580.65.06, 9.0", "cuda13"),
    ],
)
def test_driver_and_compute_capability_select_cuda_version(tmp_path, gpus, expected_extra):
    add_nvidia_smi(tmp_path, gpus)
    assert run_script(tmp_path) == (f"{expected_extra}\n", "")


@pytest.mark.parametrize(
    ("output", "exit_code"),
    [("520.61.05, 8.0", 0), ("580.65.06, 5.0", 0), ("580.65.06, [N/A]", 0), ("No devices were found", 6)],
)
def test_unusable_gpu_prints_warning_and_no_extra(tmp_path, output, exit_code):
    add_nvidia_smi(tmp_path, output, exit_code)
    stdout, stderr = run_script(tmp_path)
    assert stdout == ""
    assert stderr.startswith("Warning: ") and output in stderr
