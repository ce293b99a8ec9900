"""How long the runtime waits, in seconds. Read each at its use, as `timeouts.NAME`, so that tests can cut it.

The user's own are options of `shoal.start()`. Two modules keep theirs: _worker/event_loop.py, so that a
worker need not import this one, and _net/handshake.py, whose layer may not.
"""

# A run
STILL_WAITING = 10.0  # before a wait says what it is for
STILL_STOPPING = 3.0  # the same for a stop's wait for calls, which nobody may expect
SECOND_CTRL_C = 1.0  # after one that is still held, another gets through
AGENT_ANSWER = 10.0  # to a command; it has then been stopped
GPU_RELEASE = 1.0  # for what a run has given up, on another host or by being killed, to show as free
TORCH_IMPORT = 120.0  # from a cold network file system
CANCEL = 1.0  # for a worker to agree to one, since it may be frozen
PY_SPY = 10.0  # for a native stack

# Pushes into a pool
PROMPT_MEMBER = 0.2  # for a member to be ready for a push, unless it is known to be busy
TRANSFER_BEAT = 0.1  # between an end's signs of life in a transfer, at the least
FROZEN_END = 1.0  # without one, before the transfer is made again without that end
SLOW_MEMBERS = 2.0  # for the other members to connect, for a peer to offer a copy, and at a source's stop
NEXT_BLOCK = 0.5  # for a member's rank to open a reading() block that another of its ranks has opened

# Between hosts
LOST_AFTER = 20.0  # of silence between weight ends outside a run, before a host counts as lost
FIRST_CONTACT = 60.0  # for such an end to call connect(), before it counts as gone
FORWARDING_AGAIN = 300.0  # before a host that was to forward weights, and did not answer, is dialled again
PEER_CHECK = 0.05  # between looks at the other weight ends, while NCCL, gloo or NIXL is waited for
CAUSE_OF_BREAK = 2.0  # after one of those has failed, for word of an end that did so first
GROUP_FORMING = 120.0  # for the ends of a push to connect their process group, once all are there
GROUP_ABORT = 5.0  # for such a group to let go, after a failure
HOST_LEAVING = 5.0  # for another host to say that it has ended
LAST_FIGURES = 2.0  # after that, for what its workers have logged to be written
ORPHAN_PROBE = 0.1  # between looks at a host whose parent was lost, until it has another
ASK_AGAIN = 0.1  # before a host daemon does, at first, when the driver has turned it away
HOST_PROBE = 2.0  # for a lost host to show that it is back
CHECK_STREAM = 0.5  # for which `shoal check` measures each link
CHECK_SILENCE = 5.0  # on such a link, before it counts as broken

# Ray and SLURM
SCHEDULER_ANSWER = 30.0  # from SLURM's controller, a Ray job's supervisor or Kubernetes, which may be busy
JOB_CLEAN_UP = 5.0  # for the agent and the job's script, after a driver that took all of its grace
SRUN_ENDING = 5.0  # for srun to kill its tasks, and pass on what they printed
RAY_CONNECT = 10.0  # to a head, where Ray itself would try for many minutes
RAY_SETTLING = 1.0  # Ray's view of what is free lags, so a refusal just after a release may not be meant

# Kubernetes
POD_LOOK = 0.1  # between looks at what the watches have brought
API_RETRY = 10.0  # between tries at the API server, or at joining a run, at the most
BAD_IMAGE = 60.0  # of refused pulls, in which the kubelet makes three, before the image counts as bad
POD_SILENCE = 30.0  # past a deleted pod's grace period, before its node counts as dead
POD_FATE = 3.0  # for a lost host's pod to show why
POD_IDLE = 60.0  # before pods that were added, and that no mesh uses, are given back

# `shoal watch`
WATCH_START = 30.0  # for a job's first worker to start the hub
WATCH_MESSAGE = 10.0  # for the hub, or one of its clients, to send or take a message
WATCH_PARENTS = 6.0  # for their answers: less than AGENT_ANSWER, and more than one may spend on a death
WATCH_RAY_LOG = 3.0  # for the raylet to log why a worker ended
WATCH_LOST = 20.0  # of silence from a parent's kernel, before its host counts as lost
WATCH_DESERTED = 60.0  # with no worker, before a hub that cannot see the driver ends
WATCH_GRACE = 30.0  # for a driver, from `shoal stop` to SIGKILL
WATCH_LEFTOVERS = 3.0  # the same for what the driver has left behind
