"""A batch job, from outside: its script, its submission and its state."""

import os
import re
import shlex
import subprocess
from collections.abc import Sequence
from typing import NamedTuple

from shoal._errors import Error

_ENDED = "BOOT_FAIL CANCELLED COMPLETED DEADLINE FAILED NODE_FAIL OUT_OF_MEMORY PREEMPTED TIMEOUT"

WARNING_VARIABLE = "SHOAL_TIME_LIMIT_SIGNAL"
"""The signal by which a driver that needs more notice than SLURM gives can warn the script itself."""

# SLURM kills what is left of a job once its script has ended. The command may be a script that dies of
# SIGTERM, so this one waits for the driver under that too. From the command's start on, bash may
# announce its death, so only the command keeps stderr.
_RUNNING = """\
pass_on() {{ kill -$1 $command 2>/dev/null; }}
end() {{ ending=1; pass_on TERM; }}
ending= warned= command=
for signal in HUP INT QUIT USR1 USR2; do trap "pass_on $signal" $signal; done
trap end TERM
{warning}
{{
  set -m
  (exec -- {command}) 2>&3 3>&- &
  command=$!
  set +m
  while kill -0 $command; do wait $command; done
  wait $command
  status=$?
  if [[ $ending ]] && kill -TERM -- -$command; then
    while kill -0 -- -$command; do sleep 0.1; done
  fi
}} 3>&2 2>/dev/null
"""

_WARNING = f"""\
# SIGUSR1 warns of the time limit. A SIGTERM alone may be from scancel, which must not requeue.
trap 'warned=1; end' USR1
export {WARNING_VARIABLE}=USR1
"""

_REQUEUEING = """
job=${SLURM_ARRAY_JOB_ID:-$SLURM_JOB_ID}${SLURM_ARRAY_TASK_ID:+_$SLURM_ARRAY_TASK_ID}
record=$(scontrol show job "$job")
if [[ $record == *" PreemptTime="[0-9]* || ( $warned && $record == *" JobState=RUNNING "* ) ]]; then
  scontrol requeue "$job"
fi
"""


class JobState(NamedTuple):
    name: str
    reason: str
    restarts: int
    nodes: str
    output: str
    code: int  # as a shell would give it

    @property
    def has_ended(self) -> bool:
        return self.name in _ENDED.split()


def script(options: Sequence[str], command: Sequence[str], requeue: bool) -> str:
    words = " ".join(map(_for_bash, command))
    directives = "".join(f"#SBATCH {_for_sbatch(option)}\n" for option in options)
    body = _RUNNING.format(command=words, warning=_WARNING * requeue) + _REQUEUEING * requeue
    return f"#!/bin/bash\n{directives}\n{body}exit $status\n"


def submit(options: Sequence[str], text: str) -> str:
    """Returns the job's id. The options are given again, since SBATCH_* variables outrank a script's."""
    # Those of a job that this runs in would mislead the new job's driver.
    outer = "SLURM_STEP", "SLURM_HET_SIZE", WARNING_VARIABLE
    variables = {name: value for name, value in os.environ.items() if not name.startswith(outer)}
    command = ["sbatch", "--parsable", *options]
    try:
        done = subprocess.run(command, input=os.fsencode(text), stdout=subprocess.PIPE, env=variables)
    except OSError as error:
        raise Error(f"could not run sbatch: {error.strerror}. Submit from a SLURM login host.") from None
    if done.returncode or not (found := re.search(rb"(?m)^([0-9]+)(;.*)?$", done.stdout)):
        raise Error("sbatch did not queue the job")
    return found[1].decode()


def state_of(job: str) -> JobState:
    """While the controller does not answer, the state is UNKNOWN."""
    done = subprocess.run(["scontrol", "show", "job", job], capture_output=True)
    record, trouble = os.fsdecode(done.stdout), os.fsdecode(done.stderr).strip()
    if "Invalid job id" in trouble:
        raise Error(f"SLURM no longer knows job {job}. `sacct -j {job}` may say how it ended.")

    def fields(pattern: str, *otherwise: str) -> Sequence[str]:
        found = re.search(rf"(?m)^ +{pattern}", record)
        return found.groups() if found else otherwise

    name, reason = fields(r"JobState=(\S+) Reason=(.*?) Dependency=", "UNKNOWN", trouble)
    restarts, code, signal = fields(r"Requeue=\S+ Restarts=(\d+) .*ExitCode=(\d+):(\d+)", "0", "0", "0")
    [nodes], [output] = fields(r"NodeList=(\S*)", ""), fields("StdOut=(.*)", "")
    status = int(code) or (int(signal) and 128 + int(signal) % 128) or int(name != "COMPLETED")
    return JobState(name, reason, int(restarts), nodes, output, status)


def _for_bash(word: str) -> str:
    """Keeps the command on one line. sbatch refuses a script with a DOS line break, even a quoted one."""
    if word.isprintable():
        return shlex.quote(word)
    plain = range(ord(" "), ord("~") + 1)
    letters = (chr(b) if b in plain and b not in b"\\'" else f"\\x{b:02x}" for b in os.fsencode(word))
    return f"$'{''.join(letters)}'"


def _for_sbatch(option: str) -> str:
    name, _, value = option.partition("=")
    if re.fullmatch(r"[\w%@:,.+/=-]*", value):
        return option
    escaped = re.sub(r'["\\]', r"\\\g<0>", value)
    return f'{name}="{escaped}"'
