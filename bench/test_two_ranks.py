"""FSDP2, and a population spread over two ranks."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import torch


def test_two_ranks(note, record):
    one_gpu = {"CUDA_VISIBLE_DEVICES": ""} if torch.cuda.device_count() == 1 else {}
    torchrun = [
        sys.executable,
        "-m",
        "torch.distributed.run",
        "--nproc-per-node=2",
        "--standalone",
        "--local-addr=127.0.0.1",
    ]
    environment = (
        os.environ | one_gpu | {"OMP_NUM_THREADS": str(max(1, torch.get_num_threads() // 2))}
    )
    environment.pop("PYTHONSAFEPATH", None)
    output = subprocess.check_output(
        [*torchrun, Path(__file__).with_name("ranks.py")], env=environment, text=True
    )
    results = list(map(json.loads, re.findall(r"^result: (.*)", output, re.M)))
    assert len(results) == 10
    for result in results:
        if isinstance(result, str):
            note(result)
        else:
            record(**result)
