"""The command line."""

import argparse
import sys
from pathlib import Path

from .cli import bench, demo, doctor


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m mmopt")
    commands = parser.add_subparsers(dest="command", required=True)
    commands.add_parser("doctor", help="report versions and backends, and check a step on each")
    timing = commands.add_parser("bench", help="time the headline cases beside torch")
    timing.add_argument("--seconds", type=float, default=10, help="how long to time each case")
    run = commands.add_parser("demo", help="train a few small transformers together")
    run.add_argument("--updates", type=int, default=300)
    run.add_argument("--models", type=int, default=16)
    run.add_argument(
        "--plot", type=Path, default=Path("mmopt-demo.png"), help="where to save the curves"
    )
    args = parser.parse_args()
    if args.command == "doctor":
        return doctor.main()
    if args.command == "bench":
        if not 0 < args.seconds < float("inf"):
            parser.error("--seconds must be a finite number above 0")
        bench.main(args.seconds)
        return 0
    if args.updates < 1 or args.models < 1:
        parser.error("--updates and --models must be 1 or more")
    demo.main(args.updates, args.models, args.plot)
    return 0


if __name__ == "__main__":
    sys.exit(main())
