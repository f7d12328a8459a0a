"""A start that cannot finish ends with an error, within the times that the manual states."""

import contextlib
import signal
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from nybble import LLM, NybbleError
from nybble_server import process_watch
from nybble_server.process_watch import ProcessWatch
from nybble_server.worker.distributed import coordinator
from nybble_server.worker.distributed.coordinator import RankCoordinator
from nybble_server.worker.distributed.liveness import Liveness
from nybble_server.worker.distributed.process_group import connection_error
from tests.processes import COMMAND, has_ended, wait_for

TWO_RANKS = {"device": "cpu", "tensor_parallel_size": 2, "threads": 1}


def rank_processes():
    children = psutil.Process().children()
    return [child for child in children if not has_ended(child) and "rank_process" in " ".join(child.cmdline())]


def test_a_starting_rank_may_be_silent_for_longer_than_a_ready_one():
    liveness = Liveness(3)
    assert liveness.find_hangs(1000) == []  # nobody is expected yet
    liveness.hear_starting(0, 1.0)
    liveness.hear_ready(1)
    liveness.expect_all()
    assert liveness.find_hangs(10) == []
    assert liveness.find_hangs(1) == ["Rank 1 hangs: it has been silent for 10 seconds."]
    liveness.find_hangs(49)
    liveness.hear_ready(1)
    assert liveness.find_hangs(1) == [f"Rank {rank} hangs: it has been silent for 60 seconds." for rank in (0, 2)]


@pytest.mark.parametrize(("cpu_share", "stalls"), [(0.001, True), (0.05, False), (None, False)])
def test_loading_stalls_only_if_no_rank_computes_or_downloads(cpu_share, stalls):
    liveness = Liveness(2)
    first_hang_s = None
    for second in range(1000):
        liveness.hear_starting(0, 5.0)
        liveness.hear_starting(1, cpu_share and 5 + cpu_share * second)
        if liveness.find_hangs(1):
            first_hang_s = first_hang_s or second
    assert first_hang_s == (300 if stalls else None)


def test_a_process_that_waits_is_hung_only_after_long_and_not_while_it_may_download():
    with subprocess.Popen([sys.executable, "-c", "print(flush=True); input()"], stdin=-1, stdout=-1) as child:
        child.stdout.readline()
        wait_for(lambda: psutil.Process(child.pid).status() == psutil.STATUS_SLEEPING)
        watch = ProcessWatch(child.pid)
        assert [watch.find_hang(1000, may_idle=True) for _ in range(2)] == [None, None]
        assert watch.find_hang(299) is None
        assert "done nothing for 300 seconds" in watch.find_hang(1)
        child.communicate(b"\n")


def test_a_rank_that_is_stopped_before_it_has_connected_is_named(tiny, monkeypatch):
    monkeypatch.setattr(process_watch, "STOPPED_S", 1)
    spawn = RankCoordinator.spawn

    def spawn_and_stop(self, setup):
        spawn(self, setup)
        if setup.rank == 1:
            self._children[1].send_signal(signal.SIGSTOP)

    monkeypatch.setattr(RankCoordinator, "spawn", spawn_and_stop)
    with pytest.raises(NybbleError, match="Rank 1 hangs: it has been stopped"):
        LLM(tiny, **TWO_RANKS)
    assert not rank_processes()


def test_a_first_exchange_that_never_ends_names_the_usual_causes(tiny, monkeypatch):
    monkeypatch.setattr(coordinator, "CONNECT_TIMEOUT_S", 1)
    # The placement reaches only one rank, which then waits for the other as it would behind a firewall.
    monkeypatch.setattr(RankCoordinator, "_broadcast", lambda self, message: self._links[0].send(message))
    with pytest.raises(NybbleError, match=r"ranks \[0, 1\] did not finish their first exchange.*GLOO_SOCKET_IFNAME"):
        LLM(tiny, **TWO_RANKS)
    assert not rank_processes()
    assert "/dev/shm" in connection_error("no", on_gpu=True).remedy


def test_a_set_up_that_fails_at_once_names_them_too(tiny, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "absent0")
    with pytest.raises(NybbleError, match=r"cannot exchange tensors: rank \d failed.*GLOO_SOCKET_IFNAME"):
        LLM(tiny, **TWO_RANKS)


def test_the_rendezvous_folder_lasts_until_the_ranks_are_closed():
    with contextlib.closing(RankCoordinator(2, None)) as ranks:
        folder = Path(ranks.rendezvous.removeprefix("file://")).parent
        assert folder.is_dir()
    assert not folder.exists()


def test_a_lone_engine_that_is_stopped_while_it_loads_ends_the_server(tiny):
    def engines():
        return [child for child in psutil.Process(server.pid).children() if "spawn_main" in " ".join(child.cmdline())]

    with subprocess.Popen([*COMMAND, "serve", tiny, "--port=0"], stderr=subprocess.PIPE, text=True) as server:
        try:
            (engine,) = wait_for(engines)
            engine.suspend()
            log = server.communicate(timeout=120)[1]
        finally:
            server.terminate()
    assert server.returncode == 1 and "The engine hangs: it has been stopped" in log and has_ended(engine)
