"""Packing and unpacking shuffled 64 KiB blocks, beside one contiguous copy of the same bytes on the same device.

    python -m benchmarks.kv_pack [cpu | cuda | npu]

Eight layers share one storage. Each time covers the host's work, and ends when the device has finished. The three are
interleaved, and each is the median of its repeats. 16 MiB is one slot of a sender's default staging.
"""

import argparse

import torch

from eeexec.cli._device_checks import CheckRank, pack_ratios
from eeexec.devices._backends import device_of, get

GOAL = 0.8


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("device", nargs="?", default="cpu")
    parser.add_argument("--repeats", type=int, default=25)
    args = parser.parse_args()
    device = str(device_of(get(args.device)))
    torch.set_num_threads(1)  # as in a rank of a server
    print(f"{device}, speed over a contiguous copy's (goal: {GOAL})\n MiB   pack  unpack")
    for blocks in (16, 128):
        me = CheckRank(0, 1, device, host="", store_address=("", 0), timeout=0, blocks=blocks)
        packing, unpacking = pack_ratios(me, args.repeats)
        print(f"{blocks:4}   {packing:.2f}    {unpacking:.2f}")


if __name__ == "__main__":
    main()
