"""Real processes on gloo. The cases are in programs/ranks.py."""

import os
from concurrent.futures import ThreadPoolExecutor

from helpers import ROOT, run_python

CASES = [
    "ddp",
    "ddp_bfloat16",
    "fsdp",
    "replicas_count_once",
    "what_shards_cannot_do",
    "checkpoint_across_world_sizes",
    "codes_move_to_fewer_ranks",
    "the_average_of_shards",
    "schedule_free_on_shards",
    "bfloat16_shards_resume_to_the_bit",
    "zero_redundancy",
    "zero_redundancy_clips_and_divides_muon",
    "partial_sums_are_refused",
    "population",
    "codes_in_a_spread_population",
    "accumulation_on_replicas_and_shards",
    "a_spread_population_refuses_dcp",
    "overflow_in_a_window",
    "nothing_is_sent_between_syncs",
    "exchanges_run_in_the_kernels",
    "sharing_sends_one_number_for_each_parameter",
    "ranks_may_differ_in_layout_and_backend",
    "ranks_that_are_apart_raise_before_any_write",
    "merging_and_metrics",
    "disagreements_raise_everywhere",
    "muon_on_replicas_and_shards",
    "muon_under_any_placement",
    "muon_in_a_spread_population",
    "prodigy_adds_its_sums_over_ranks",
    "prodigy_in_a_spread_population",
]


def test_every_mode_on_two_ranks_then_on_three(tmp_path):
    def run(rank, world):
        environment = {
            "PYTHONPATH": os.pathsep.join(map(str, (ROOT, ROOT / "tests"))),
            "GLOO_SOCKET_IFNAME": "lo",
            "CUDA_VISIBLE_DEVICES": "",
        }
        return run_python(
            ROOT / "tests/programs/ranks.py",
            rank,
            world,
            tmp_path,
            *CASES,
            check=False,
            **environment,
        )

    for world in (2, 3):
        with ThreadPoolExecutor(world) as ranks:
            results = list(ranks.map(run, range(world), [world] * world))
        errors = "\n".join(result.stderr[-2500:] for result in results)
        assert [[line for line in r.stdout.split() if line in CASES] for r in results] == [
            CASES
        ] * world, errors
