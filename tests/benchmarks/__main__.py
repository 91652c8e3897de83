"""Run benchmarks, each in a process of its own: `python -m tests.benchmarks [TOPIC ...]`."""

import argparse
import os
import subprocess
import sys
from pathlib import Path

FOLDER = Path(__file__).resolve().parent
ONE_THREAD = dict.fromkeys(["OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS"], "1")


def main():
    # A topic is a module that can be run. The others hold what topics share.
    known = [
        path.stem
        for path in sorted(FOLDER.glob("[!_]*.py"))
        if 'if __name__ == "__main__":' in path.read_text(encoding="utf-8")
    ]
    parser = argparse.ArgumentParser(prog="python -m tests.benchmarks", description=__doc__)
    parser.add_argument("topics", nargs="*", help=f"default: all of {', '.join(known)}")
    topics = parser.parse_args().topics or known
    if unknown := [topic for topic in topics if topic not in known]:
        parser.error(f"there is no topic {unknown[0]!r}; choose from {', '.join(known)}")

    failed = []
    for topic in topics:
        print(f"\n## {topic}\n", flush=True)
        command = [sys.executable, "-m", f"tests.benchmarks.{topic}"]
        if subprocess.call(command, cwd=FOLDER.parents[1], env=os.environ | ONE_THREAD):
            failed.append(topic)
    return f"Failed: {', '.join(failed)}" if failed else 0


if __name__ == "__main__":
    sys.exit(main())
