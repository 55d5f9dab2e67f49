"""The command line."""

import argparse
import sys
from pathlib import Path

from .cli import demo, doctor


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m mmopt")
    commands = parser.add_subparsers(dest="command", required=True)
    commands.add_parser("doctor", help="report versions and backends, and check a step on each")
    run = commands.add_parser("demo", help="train a few small transformers together")
    run.add_argument("--updates", type=int, default=300)
    run.add_argument("--models", type=int, default=16)
    run.add_argument(
        "--plot", type=Path, default=Path("mmopt-demo.png"), help="where to save the curves"
    )
    args = parser.parse_args()
    if args.command == "doctor":
        return doctor.main()
    if args.updates < 1 or args.models < 1:
        parser.error("--updates and --models must be 1 or more")
    demo.main(args.updates, args.models, args.plot)
    return 0


if __name__ == "__main__":
    sys.exit(main())
