#!/usr/bin/env bash
# Prints the pip extra for this machine's accelerator: tpu, cuda13 or cuda. Prints nothing on a CPU-only machine.
#
# usage: launch/detect_extra.sh [ROOT]
#
# ROOT is the directory that contains dev/ and sys/ (default /). The script makes no network request.
# If JAX does not support the GPU or its driver, it prints a warning to stderr and no extra.

set -eu

root=${1:-}

# The IDs are those of jax._src.hardware_utils. The vendor ID alone also matches Google's virtual NICs and disks.
has_tpu() {
  local path
  # /dev/accel/ is a directory of other vendors' accelerators, and /dev/vfio/ can be any passed-through device.
  for path in "$root"/dev/accel[0-9]*; do
    if [[ -e $path ]]; then return 0; fi
  done
  for path in "$root"/sys/bus/pci/devices/*; do
    [[ -r $path/vendor && -r $path/device && $(<"$path/vendor") == 0x1ae0 ]] || continue
    case $(<"$path/device") in
      0x0027 | 0x0056 | 0x005e | 0x0062 | 0x0063 | 0x006f | 0x0076 | 0x007c | 0x0083) return 0 ;;
    esac
  done
  return 1
}

# JAX's requirements (https://docs.jax.dev/en/latest/installation.html):
#   CUDA 13: driver >= 580 and compute capability >= 7.5
#   CUDA 12: driver >= 525 and compute capability >= 5.2
print_cuda_extra() {
  local gpus gpu driver capability extra=''
  local gpu_pattern='^([0-9]+)[0-9.]*, *([0-9]+)\.([0-9])'
  command -v nvidia-smi >/dev/null || return 0
  if ! gpus=$(nvidia-smi --query-gpu=driver_version,compute_cap --format=csv,noheader 2>&1); then
    echo "Warning: nvidia-smi failed, so no CUDA extra is selected: $gpus" >&2
    return 0
  fi
  while IFS= read -r gpu; do
    [[ $gpu =~ $gpu_pattern ]] || continue
    driver=${BASH_REMATCH[1]} capability=${BASH_REMATCH[2]}${BASH_REMATCH[3]}
    if ((driver >= 580 && capability >= 75)); then
      extra=${extra:-cuda13}
    elif ((driver >= 525 && capability >= 52)); then
      extra=cuda # CUDA 12 also supports the machine's newer GPUs.
    fi
  done <<<"$gpus"
  if [[ $extra ]]; then
    echo "$extra"
  elif [[ $gpus ]]; then
    echo "Warning: no CUDA extra is selected. JAX requires driver >= 525 and compute capability >= 5.2," \
      "but nvidia-smi reports: $gpus" >&2
  fi
}

if has_tpu; then echo tpu; else print_cuda_extra; fi
