"""Runs clang-tidy over a build's sources: `python scripts/tidy.py BUILD_FOLDER JOBS FILE...`.

Most of its time goes to reading headers, so files that are compiled alike are checked as one text. They are
copied into it, since some checks pass over included files.
"""

import json
import re
import shlex
import subprocess
import sys
import tempfile
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

SETTINGS = Path(__file__).resolve().parents[1] / ".clang-tidy"


def by_flags(build, files):
    entries = json.loads(Path(build, "compile_commands.json").read_text())
    commands = {Path(entry["file"]).resolve(): shlex.split(entry["command"]) for entry in entries}
    groups = defaultdict(list)
    for file in files:
        if file not in commands:
            sys.exit(f"{file} is not part of the build in {build}")
        words = commands[file]
        groups[f"-iquote{file.parent}", *words[1 : words.index("-o")]].append(file)
    return groups


def lines_of(files):
    """Each with its place, and without the includes of earlier files, which would count as duplicates."""
    included = set()
    for file in files:
        own = file.read_text().splitlines()
        yield from ((f"{file}:{at}", line) for at, line in enumerate(own, 1) if line not in included)
        included |= {line for line in own if line.startswith("#include")}


def findings(flags, files):
    places, lines = zip(*lines_of(files), strict=True)
    with tempfile.NamedTemporaryFile("w", suffix=".cpp") as whole:
        print(*lines, sep="\n", file=whole, flush=True)
        command = ["clang-tidy", "--quiet", f"--config-file={SETTINGS}", whole.name, "--", *flags]
        run = subprocess.run(
            command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, check=False
        )
    if run.returncode == 0:
        return ""
    said = re.sub(rf"{re.escape(whole.name)}:(\d+)", lambda found: places[int(found[1]) - 1], run.stdout)
    return f"{said}clang-tidy failed in {files[0].parent}\n"


def main(build, jobs, *files):
    groups = by_flags(build, [Path(file).resolve() for file in files])
    largest_first = sorted(groups.items(), key=lambda group: -len(group[1]))
    with ThreadPoolExecutor(int(jobs)) as threads:
        found = "".join(threads.map(lambda group: findings(*group), largest_first))
    print(found, end="")
    return bool(found)


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
