"""From the real pynvml, on a stand-in library, to what a job sees."""

import json

import psutil
import pytest

import remote
from remote.exceptions import ResourceError
from tests.support import gpus as nvml
from tests.support.gpu_probe import Probe
from tests.support.gpus import GIB, Card, Gpus
from tests.support.ports import free_port
from tests.support.ranks import Rank
from tests.support.refusal import refusal
from tests.support.waiting import is_running, until


def probe(**options):
    """Returns once it runs."""
    actor = Probe.options(**options)()
    assert actor.pid
    return actor


def never_fits(match, **options):
    with pytest.raises(ResourceError, match=match):
        remote.remote_class(**options)(Probe._original)()


class Site:
    def __init__(self, machine):
        self.machine, self.gpus = machine, []

    def install(self, cards, **options):
        """Gives the environment in which they are seen."""
        self.gpus.append(Gpus(self.machine.folder / f"gpus{len(self.gpus)}", cards, **options))
        return self.gpus[-1].env

    def start(self, first, *others):
        """A worker for each list of cards, with this process as a client."""
        flags = "--cpu_num", 2, "--gpu_num", "all"
        self.machine.start(*flags, env=self.install(first))
        for cards in others:
            self.machine.xparl("connect", *flags, env=self.install(cards))
        remote.connect(self.machine.address, token=self.machine.token())

    def cards(self):
        return [card for worker in self.machine.status()["workers"] for card in worker["cards"]]

    def waiting(self, count=1):
        def reasons():
            found = [job["reason"] for job in self.machine.status()["jobs"] if job["state"] == "queued"]
            return len(found) == count and found

        return until(reasons, f"{count} waiting job(s)")

    def until_outside(self, index, gib):
        until(lambda: self.cards()[index]["memory_outside"] == gib * GIB, f"{gib} GiB to count as an outsider's")


@pytest.fixture
def site(machine):
    return Site(machine)


def test_ids_of_two_digits_are_two_cards(site, machine):
    machine.start("--gpu", "10,11", env=site.install([Card()] * 12))
    assert machine.status()["gpu"] == {"total": 2, "free": 2, "booked": 0}
    remote.connect(machine.address, token=machine.token())
    actor = probe(n_gpu=2)
    assert (actor.cards, actor.order, list(remote.info(actor).gpus)) == ("10,11", "PCI_BUS_ID", [10, 11])


def test_cards_that_cannot_be_offered_are_refused_and_nothing_is_left(site, machine):
    env = site.install([Card(), Card(mig=True)])
    for flags, message in [
        (("--gpu", "0,0"), "names a card twice"),
        (("--gpu", "7"), "there is no GPU 7 on this machine. The GPUs here are: 0, 1"),
        (("--gpu", "1"), "GPU 1 is in MIG mode"),
        (("--gpu_num", "2"), "but 1 can be used here. GPU 1 is in MIG mode"),
    ]:
        assert message in refusal(machine, "start", "--host", "127.0.0.1", "--port", free_port(), *flags, env=env)
        assert machine.processes() == []


def test_a_broken_driver_is_named_only_to_those_who_ask_for_gpus(site, machine):
    env = site.install([Card()], driver_error=nvml.DRIVER_NOT_LOADED)
    machine.start("--cpu_num", 1, env=env)
    for flags in (("--gpu_num", "all"), ("--gpu_num", 1), ("--gpu", 0)):
        assert "Driver Not Loaded" in refusal(machine, "connect", *flags, env=env)


def test_only_inherited_cards_are_offered(site, machine):
    env = site.install([Card()] * 8)
    machine.start("--gpu_num", "all", env=env | {"CUDA_VISIBLE_DEVICES": "4,6"})
    assert [card["index"] for card in site.cards()] == [4, 6]
    uuids = f"{site.gpus[0].cards[7].uuid},{site.gpus[0].cards[1].uuid[:12]}"
    machine.xparl("connect", "--gpu_num", "all", env=env | {"CUDA_VISIBLE_DEVICES": uuids})
    message = refusal(machine, "connect", "--gpu_num", 1, env=env | {"CUDA_VISIBLE_DEVICES": ""})
    assert "CUDA_VISIBLE_DEVICES is ''" in message
    remote.connect(machine.address, token=machine.token())
    actors = [probe(n_gpu=2), probe(n_gpu=2)]
    assert sorted(actor.cards for actor in actors) == ["1,7", "4,6"]


def test_cards_are_offered_only_when_asked_for_and_once(site, machine):
    env = site.install([Card(), Card(mig=True), Card(), Card(failing={"handle": nvml.NO_PERMISSION})])
    said = machine.xparl("start", "--host", "127.0.0.1", "--port", free_port(), env=env).stdout
    assert "has 2 GPU(s), which are not offered" in said and site.cards() == []

    said = machine.xparl("connect", "--gpu_cluster", "--gpu_num", "all", env=env).stdout
    assert "offers 0 CPUs and 2 GPUs" in said
    assert "GPU 1 is in MIG mode" in said and "GPU 3 cannot be read: Insufficient Permissions" in said
    (owner,) = [worker["id"] for worker in machine.status()["workers"] if worker["cards"]]
    assert f"is already offered by worker {owner}" in refusal(machine, "connect", "--gpu", 2, env=env)
    assert [card["index"] for card in site.cards()] == [0, 2]


def test_small_jobs_pack_so_that_a_big_one_fits(site):
    site.start([Card()] * 4, [Card()] * 4)
    small = [probe(n_gpu=1) for _ in range(4)]
    big = probe(n_gpu=4)
    assert sorted(actor.cards for actor in small) == list("0123") and big.cards == "0,1,2,3"
    assert {actor.machine for actor in small} == {"gpus0", "gpus1"} - {big.machine}


def test_fractions_share_cards_and_wait_when_the_room_is_split(site):
    site.start([Card()] * 2)
    actors = [probe(n_gpu=0.4) for _ in range(4)]
    assert [actor.cards for actor in actors] == list("0011")
    fifth = Probe.options(n_gpu=0.4)()
    assert "is split over several cards" in site.waiting()[0]
    remote.destroy(actors[2])
    assert fifth.cards == "1"


def test_what_no_worker_could_ever_fit_fails_at_once(site):
    site.start([Card()] * 2, [Card()] * 2)
    never_fits("no worker has more than 2 GPUs", n_gpu=3)
    never_fits(r"no worker has that model \(there are: NVIDIA A40\)", n_gpu=1, gpu_model="h100")
    never_fits("no card has more than 48 GiB", gpu_memory="49GiB")


def test_a_big_request_holds_up_no_cpu_job_and_is_not_starved_by_small_ones(site):
    site.start([Card()] * 2)
    other = site.machine.write(
        "other.py",
        """
        import sys, remote

        class Other:
            pass

        remote.connect()
        actor = remote.remote_class(n_gpu=int(sys.argv[1]))(Other)()
        print(*remote.info(actor).gpus, flush=True)
        sys.stdin.read()
        """,
    )
    first, second = probe(n_gpu=1), probe(n_gpu=1)
    big = site.machine.spawn(other, 2)
    site.waiting()
    assert probe().cards == ""

    small = site.machine.spawn(other, 1)
    site.waiting(2)
    remote.destroy(first)
    assert any("kept for a request that is ahead of it" in reason for reason in site.waiting(2))
    remote.destroy(second)
    assert big.stdout.readline() == "0 1\n"
    big.stdin.close()
    assert small.stdout.readline() == "0\n"


def test_memory_is_booked_before_it_is_allocated(site):
    site.start([Card(gib=16)])
    actors = [Probe.options(gpu_memory="4GiB")() for _ in range(10)]
    site.waiting(6)
    (card,) = site.cards()
    assert (len(card["jobs"]), card["memory_booked"], card["memory_used"]) == (4, 16 * GIB, 0)
    remote.destroy(actors[0])
    assert actors[4].cards == "0"
    site.waiting(5)


def test_an_outsider_is_avoided_and_left_alone(site, machine):
    outsider = psutil.Process(machine.spawn("-c", "input()").pid)
    site.start([Card(processes={outsider.pid: 20}), Card()])
    elsewhere = probe(gpu_memory="40GiB")
    assert elsewhere.cards == "1"
    second = Probe.options(gpu_memory="40GiB")()
    assert "a process outside the cluster holds 20 GiB of GPU 0" in site.waiting()[0]
    site.gpus[0].change(0, processes={})
    assert second.cards == "0"
    assert is_running(outsider) and outsider.status() != psutil.STATUS_STOPPED


def test_a_desktop_the_driver_and_our_own_jobs_block_nothing(site):
    site.start([Card(processes={1: 2}, reserved_gib=4)])
    remote.destroy(probe(n_gpu=1))
    half = probe(n_gpu=0.5)
    site.gpus[0].change(0, processes={1: 3, half.pid: 20})
    site.until_outside(0, 3)
    assert probe(n_gpu=0.5).cards == "0"


def test_model_and_memory_choose_the_card_and_a_cpu_job_sees_none(site):
    site.start([Card("NVIDIA A100-SXM4-80GB", 80), Card("Tesla T4", 16)])
    assert probe(n_gpu=0.1, gpu_model="a100").cards == "0"
    assert probe(n_gpu=0.1, gpu_model="TESLA t4").cards == "1"
    assert probe(gpu_memory="20GiB").cards == "0"
    assert probe().cards == ""


def test_env_cannot_override_the_granted_cards(site):
    site.start([Card()] * 2)
    for n_gpu, cards in ((0, ""), (1, "0")):
        with pytest.warns(UserWarning, match="env cannot set CUDA_"):
            actor = probe(n_gpu=n_gpu, env={"CUDA_VISIBLE_DEVICES": "1", "CUDA_DEVICE_ORDER": "FASTEST_FIRST"})
        assert (actor.cards, actor.order) == (cards, "PCI_BUS_ID")


def test_failing_queries_cost_only_their_own_readings(site):
    failing = dict.fromkeys(("model", "mig", "memory_v2", "utilisation", "temperature"), nvml.NOT_SUPPORTED)
    failing |= dict.fromkeys(("temperature_v", "compute_mode"), nvml.NOT_SUPPORTED)
    site.start([Card(processes={1: 1}, sizes_hidden=True, failing=failing), Card(failing={"processes": 999})])
    readings = [(card["model"], card["memory_used"], card["utilisation"], card["temperature"]) for card in site.cards()]
    assert readings == [("unknown model", GIB, None, None), ("NVIDIA A40", 0, 37, 61)]
    assert probe(n_gpu=2).cards == "0,1"


def test_each_kind_of_card_is_offered_with_what_a_job_can_have_of_it(site):
    unified = dict.fromkeys(("memory", "memory_v2", "utilisation"), nvml.NOT_SUPPORTED)
    site.start(
        [
            Card("Unified", processes={1: 1}, failing=unified | {"temperature": nvml.NOT_SUPPORTED}),
            Card("\udcf8\udc95", reserved_gib=2, failing={"temperature_v": nvml.NOT_SUPPORTED}),
            Card("Sole", compute_mode=nvml.EXCLUSIVE_PROCESS),
            Card(compute_mode=nvml.PROHIBITED),
        ]
    )
    assert [(card["model"], card["memory"], card["memory_used"], card["temperature"]) for card in site.cards()] == [
        ("Unified", psutil.virtual_memory().total, GIB, 61),
        ("unknown model", 46 * GIB, 0, 61),
        ("Sole", 48 * GIB, 0, 61),
    ]
    actors = [probe(n_gpu=0.1, gpu_model="unified"), probe(n_gpu=0.1, gpu_model="sole")]
    assert [list(remote.info(actor).gpus) for actor in actors] == [[0], [2]]
    assert site.cards()[2]["memory_booked"] == 48 * GIB


def test_cards_go_by_uuid_once_one_has_failed_even_if_that_is_not_offered(site, machine):
    machine.start("--gpu", 1, env=site.install([Card()] * 2))
    remote.connect(machine.address, token=machine.token())
    (gpus,), before = site.gpus, probe(n_gpu=0.1)
    gpus.change(0, failing=dict.fromkeys(("memory", "memory_v2", "utilisation"), nvml.GPU_IS_LOST))
    until(lambda: probe(n_gpu=0.1).cards == gpus.cards[1].uuid, "the worker to notice")
    assert before.cards == "1" and list(remote.info(probe(n_gpu=0.1)).gpus) == [1]


def test_local_rank_and_cuda_0_both_name_a_ranks_own_card_and_the_workers_place_stays_behind(site, machine):
    of_worker = {
        "SLURM_NTASKS": "8",
        "SLURM_PROCID": "5",
        "PMI_RANK": "5",
        "NODE_RANK": "5",
        "SLURM_TMPDIR": "/scratch",
    }
    machine.start("--gpu_num", 2, env=site.install([Card()] * 2) | of_worker)
    remote.connect(machine.address, token=machine.token())
    envs = remote.broadcast(remote.group(Rank, 2, n_gpu=0.25), "variables")
    for rank, env in enumerate(envs):
        cards = env["CUDA_VISIBLE_DEVICES"].split(",")
        assert cards[int(env["LOCAL_RANK"])] == cards[0] == env["XPARL_JOB_LOCAL_RANK"] == str(rank)
        assert (env["GROUP_RANK"], env["LOCAL_WORLD_SIZE"], env["GROUP_WORLD_SIZE"]) == (str(rank), "1", "2")
        assert of_worker.keys() & env.keys() == {"SLURM_TMPDIR"}
    assert envs[0]["TORCHELASTIC_RUN_ID"] == envs[1]["TORCHELASTIC_RUN_ID"]


@pytest.mark.parametrize("starts_cuda", [False, True])
def test_a_preload_that_starts_cuda_is_named_to_those_who_ask_for_gpus(site, machine, starts_cuda):
    env = site.install([Card()])
    site.gpus[0].add_cuda()
    module = machine.write("early.py", "import ctypes; ctypes.CDLL('libcuda.so.1')" + ".cuInit(0)" * starts_cuda)
    env = env | {"PYTHONPATH": f"{machine.env['PYTHONPATH']}:{module.parent}"}
    machine.start("--gpu_num", 1, "--preload", "early", env=env)
    remote.connect(machine.address, token=machine.token())
    if starts_cuda:
        with pytest.raises(remote.exceptions.ActorDiedError, match="--preload early starts CUDA"):
            probe(n_gpu=1)
    assert probe(n_gpu=0 if starts_cuda else 1).cards == ("" if starts_cuda else "0")


def test_doctor_names_a_card_that_has_stopped_answering(site, machine):
    site.start([Card()] * 2)
    site.gpus[0].change(1, failing=dict.fromkeys(("memory", "memory_v2", "utilisation"), nvml.GPU_IS_LOST))

    def failures():
        findings = json.loads(machine.xparl("doctor", "--json", check=False).stdout)
        return [finding for finding in findings if finding["result"] == "failed"]

    (failure,) = until(failures, "doctor to notice")
    assert failure["text"] == "GPU 1 does not answer" and "nvidia-smi" in failure["fix"]


def test_the_embedded_cluster_has_every_usable_card_or_as_many_as_asked(site, machine):
    script = """
        import os, sys, remote

        class Probe:
            def cards(self):
                return os.environ["CUDA_VISIBLE_DEVICES"]

        remote.connect(**({"gpu_num": int(sys.argv[2])} if sys.argv[2:] else {}))
        print(remote.remote_class(n_gpu=int(sys.argv[1]))(Probe)().cards())
    """
    env = site.install([Card(), Card(mig=True), Card()])
    result = machine.script(script, 2, env=env)
    assert result.stdout == ",".join(card.uuid for card in site.gpus[0].cards[::2]) + "\n"
    assert "and 2 GPUs. GPU 1 is in MIG mode" in result.stderr
    assert "no worker has more than 1 GPU" in machine.script(script, 2, 1, env=env, check=False).stderr
    assert "asked for 3 GPU(s), but 2 can be used" in machine.script(script, 1, 3, env=env, check=False).stderr
