"""`python -m tools.gpu_check --out DIR`. This process imports only the standard library."""

import argparse
import signal
import sys
from pathlib import Path

from tools.gpu_check.runner import STAGES, Request, run_check


def main() -> int:
    names = [stage.name for stage in STAGES]
    parser = argparse.ArgumentParser(
        prog="python -m tools.gpu_check",
        description="Checks and times the trainer and the built-in engine on one GPU.",
        epilog="The check downloads nothing. A machine with no network needs torch 2.11 or later, "
        "transformers, accelerate, NumPy, SciPy, PyArrow, mpmath and psutil. Gather the other "
        "wheels with `make gpu-kit` (for Python 3.12, or GPU_PYTHON_VERSION), copy the clone "
        "over, and pass --kit .cache/gpu-kit. Nothing is installed there.",
    )
    parser.add_argument("--out", type=Path, required=True, help="for results.json and log.txt")
    parser.add_argument(
        "--device", choices=["cuda", "cpu"], default="cuda", help="cpu uses tiny sizes"
    )
    parser.add_argument("--stages", nargs="+", choices=names, default=names, help="only these")
    parser.add_argument("--families", nargs="+", default=[], help="only these model families")
    parser.add_argument("--kit", type=Path, help="wheels to use, as `make gpu-kit` gathers them")
    arguments = parser.parse_args()
    if arguments.kit and not any(arguments.kit.glob("*.whl")):
        parser.error(f"--kit: {arguments.kit} holds no wheels; run `make gpu-kit`")
    # Unwinding ends the stages' processes and removes their models.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        return 0 if run_check(Request(**vars(arguments))) else 1
    except KeyboardInterrupt:
        return 130


if __name__ == "__main__":
    sys.exit(main())
