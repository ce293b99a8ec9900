"""A recipe's process group listens on loopback alone when its mesh is on one machine."""

import os

import psutil
import torch
import torch.distributed as dist

import shoal
from shoal.recipes._process_group import init_process_group


class Member:
    def __init__(self):
        os.environ.pop("GLOO_SOCKET_IFNAME", None)
        init_process_group("gloo")

    def sum_of_ranks(self):
        total = torch.tensor(shoal.context().rank + 1)
        dist.all_reduce(total, group=dist.new_group())  # as a device mesh makes them
        return int(total)

    def listening(self):
        sockets = psutil.Process().net_connections("tcp")
        return int(os.environ["MASTER_PORT"]), [
            tuple(s.laddr) for s in sockets if s.status == psutil.CONN_LISTEN
        ]


def test_the_store_and_gloo_listen_on_loopback_alone(cluster):
    members = cluster.spawn(Member, 2)()
    assert members.all(Member.sum_of_ranks)().result() == [3, 3]
    (port, first), (_, second) = members.all(Member.listening)().result()
    assert ("127.0.0.1", port) in first
    assert second  # gloo's own
    assert {address for address, _ in first + second} == {"127.0.0.1"}
