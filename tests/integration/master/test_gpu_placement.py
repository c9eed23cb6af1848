"""From the real pynvml, on a fake library, to what a job sees."""

import json

import psutil
import pytest

import remote
from remote.exceptions import ResourceError
from tests.support import gpus as nvml
from tests.support.gpu_probe import Probe
from tests.support.gpus import GIB, FakeGpu, Gpus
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
        self.machine, self.installed = machine, []

    def install(self, gpus, **options):
        """Gives the environment in which they are seen."""
        self.installed.append(Gpus(self.machine.folder / f"gpus{len(self.installed)}", gpus, **options))
        return self.installed[-1].env

    def start(self, first, *others):
        """A worker for each list of GPUs, with this process as a client."""
        flags = "--cpu_num", 2, "--gpu_num", "all"
        self.machine.start(*flags, env=self.install(first))
        for gpus in others:
            self.machine.xparl("connect", *flags, env=self.install(gpus))
        remote.connect(self.machine.address, token=self.machine.token())

    def gpus(self):
        return [gpu for worker in self.machine.status()["workers"] for gpu in worker["cards"]]

    def waiting(self, count=1):
        def reasons():
            found = [job["reason"] for job in self.machine.status()["jobs"] if job["state"] == "queued"]
            return len(found) == count and found

        return until(reasons, f"{count} waiting job(s)")

    def until_outside(self, index, gib):
        until(lambda: self.gpus()[index]["memory_outside"] == gib * GIB, f"{gib} GiB to count as an outsider's")


@pytest.fixture
def site(machine):
    return Site(machine)


def test_ids_of_two_digits_are_two_gpus(site, machine):
    machine.start("--gpu", "10,11", env=site.install([FakeGpu()] * 12))
    assert machine.status()["gpu"] == {"total": 2, "free": 2, "booked": 0}
    remote.connect(machine.address, token=machine.token())
    actor = probe(n_gpu=2)
    assert (actor.gpus, actor.order, list(remote.info(actor).gpus)) == ("10,11", "PCI_BUS_ID", [10, 11])


def test_gpus_that_cannot_be_offered_are_refused_and_nothing_is_left(site, machine):
    env = site.install([FakeGpu(), FakeGpu(mig=True)])
    for flags, message in [
        (("--gpu", "0,0"), "names a GPU twice"),
        (("--gpu", "7"), "there is no GPU 7 on this machine. The GPUs here are: 0, 1"),
        (("--gpu", "1"), "GPU 1 is in MIG mode"),
        (("--gpu_num", "2"), "but 1 can be used here. GPU 1 is in MIG mode"),
    ]:
        assert message in refusal(machine, "start", "--host", "127.0.0.1", "--port", free_port(), *flags, env=env)
        assert machine.processes() == []


def test_a_broken_driver_is_named_only_to_those_who_ask_for_gpus(site, machine):
    env = site.install([FakeGpu()], driver_error=nvml.DRIVER_NOT_LOADED)
    machine.start("--cpu_num", 1, env=env)
    for flags in (("--gpu_num", "all"), ("--gpu_num", 1), ("--gpu", 0)):
        assert "Driver Not Loaded" in refusal(machine, "connect", *flags, env=env)


def test_only_inherited_gpus_are_offered(site, machine):
    env = site.install([FakeGpu()] * 8)
    machine.start("--gpu_num", "all", env=env | {"CUDA_VISIBLE_DEVICES": "4,6"})
    assert [gpu["index"] for gpu in site.gpus()] == [4, 6]
    uuids = f"{site.installed[0].gpus[7].uuid},{site.installed[0].gpus[1].uuid[:12]}"
    machine.xparl("connect", "--gpu_num", "all", env=env | {"CUDA_VISIBLE_DEVICES": uuids})
    message = refusal(machine, "connect", "--gpu_num", 1, env=env | {"CUDA_VISIBLE_DEVICES": ""})
    assert "CUDA_VISIBLE_DEVICES is ''" in message
    remote.connect(machine.address, token=machine.token())
    actors = [probe(n_gpu=2), probe(n_gpu=2)]
    assert sorted(actor.gpus for actor in actors) == ["1,7", "4,6"]


def test_gpus_are_offered_only_when_asked_for_and_once(site, machine):
    env = site.install([FakeGpu(), FakeGpu(mig=True), FakeGpu(), FakeGpu(failing={"handle": nvml.NO_PERMISSION})])
    said = machine.xparl("start", "--host", "127.0.0.1", "--port", free_port(), env=env).stdout
    assert "has 2 GPU(s), which are not offered" in said and site.gpus() == []

    said = machine.xparl("connect", "--gpu_cluster", "--gpu_num", "all", env=env).stdout
    assert "offers 0 CPUs and 2 GPUs" in said
    assert "GPU 1 is in MIG mode" in said and "GPU 3 cannot be read: Insufficient Permissions" in said
    (owner,) = [worker["id"] for worker in machine.status()["workers"] if worker["cards"]]
    assert f"is already offered by worker {owner}" in refusal(machine, "connect", "--gpu", 2, env=env)
    assert [gpu["index"] for gpu in site.gpus()] == [0, 2]


def test_small_jobs_pack_so_that_a_big_one_fits(site):
    site.start([FakeGpu()] * 4, [FakeGpu()] * 4)
    small = [probe(n_gpu=1) for _ in range(4)]
    big = probe(n_gpu=4)
    assert sorted(actor.gpus for actor in small) == list("0123") and big.gpus == "0,1,2,3"
    assert {actor.machine for actor in small} == {"gpus0", "gpus1"} - {big.machine}


def test_fractions_share_gpus_and_wait_when_the_room_is_split(site):
    site.start([FakeGpu()] * 2)
    actors = [probe(n_gpu=0.4) for _ in range(4)]
    assert [actor.gpus for actor in actors] == list("0011")
    fifth = Probe.options(n_gpu=0.4)()
    assert "is split over several GPUs" in site.waiting()[0]
    remote.destroy(actors[2])
    assert fifth.gpus == "1"


def test_what_no_worker_could_ever_fit_fails_at_once(site):
    site.start([FakeGpu()] * 2, [FakeGpu()] * 2)
    never_fits("no worker has more than 2 GPUs", n_gpu=3)
    never_fits(r"no worker has that model \(there are: NVIDIA A40\)", n_gpu=1, gpu_model="h100")
    never_fits("no GPU has more than 48 GiB", gpu_memory="49GiB")


def test_a_big_request_holds_up_no_cpu_job_and_is_not_starved_by_small_ones(site):
    site.start([FakeGpu()] * 2)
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
    assert probe().gpus == ""

    small = site.machine.spawn(other, 1)
    site.waiting(2)
    remote.destroy(first)
    assert any("kept for a request that is ahead of it" in reason for reason in site.waiting(2))
    remote.destroy(second)
    assert big.stdout.readline() == "0 1\n"
    big.stdin.close()
    assert small.stdout.readline() == "0\n"


def test_memory_is_booked_before_it_is_allocated(site):
    site.start([FakeGpu(gib=16)])
    actors = [Probe.options(gpu_memory="4GiB")() for _ in range(10)]
    site.waiting(6)
    (gpu,) = site.gpus()
    assert (len(gpu["jobs"]), gpu["memory_booked"], gpu["memory_used"]) == (4, 16 * GIB, 0)
    remote.destroy(actors[0])
    assert actors[4].gpus == "0"
    site.waiting(5)


def test_an_outsider_is_avoided_and_left_alone(site, machine):
    outsider = psutil.Process(machine.spawn("-c", "input()").pid)
    site.start([FakeGpu(processes={outsider.pid: 20}), FakeGpu()])
    elsewhere = probe(gpu_memory="40GiB")
    assert elsewhere.gpus == "1"
    second = Probe.options(gpu_memory="40GiB")()
    assert "a process outside the cluster holds 20 GiB of GPU 0" in site.waiting()[0]
    site.installed[0].change(0, processes={})
    assert second.gpus == "0"
    assert is_running(outsider) and outsider.status() != psutil.STATUS_STOPPED


def test_a_desktop_the_driver_and_our_own_jobs_block_nothing(site):
    site.start([FakeGpu(processes={1: 2}, reserved_gib=4)])
    remote.destroy(probe(n_gpu=1))
    half = probe(n_gpu=0.5)
    site.installed[0].change(0, processes={1: 3, half.pid: 20})
    site.until_outside(0, 3)
    assert probe(n_gpu=0.5).gpus == "0"


def test_model_and_memory_choose_the_gpu_and_a_cpu_job_sees_none(site):
    site.start([FakeGpu("NVIDIA A100-SXM4-80GB", 80), FakeGpu("Tesla T4", 16)])
    assert probe(n_gpu=0.1, gpu_model="a100").gpus == "0"
    assert probe(n_gpu=0.1, gpu_model="TESLA t4").gpus == "1"
    assert probe(gpu_memory="20GiB").gpus == "0"
    assert probe().gpus == ""


def test_env_cannot_override_the_granted_gpus(site):
    site.start([FakeGpu()] * 2)
    for n_gpu, gpus in ((0, ""), (1, "0")):
        with pytest.warns(UserWarning, match="env cannot set CUDA_"):
            actor = probe(n_gpu=n_gpu, env={"CUDA_VISIBLE_DEVICES": "1", "CUDA_DEVICE_ORDER": "FASTEST_FIRST"})
        assert (actor.gpus, actor.order) == (gpus, "PCI_BUS_ID")


def test_failing_queries_cost_only_their_own_readings(site):
    failing = dict.fromkeys(("model", "mig", "memory_v2", "utilisation", "temperature"), nvml.NOT_SUPPORTED)
    failing |= dict.fromkeys(("temperature_v", "compute_mode"), nvml.NOT_SUPPORTED)
    site.start([FakeGpu(processes={1: 1}, sizes_hidden=True, failing=failing), FakeGpu(failing={"processes": 999})])
    readings = [(gpu["model"], gpu["memory_used"], gpu["utilisation"], gpu["temperature"]) for gpu in site.gpus()]
    assert readings == [("unknown model", GIB, None, None), ("NVIDIA A40", 0, 37, 61)]
    assert probe(n_gpu=2).gpus == "0,1"


def test_each_kind_of_gpu_is_offered_with_what_a_job_can_have_of_it(site):
    unified = dict.fromkeys(("memory", "memory_v2", "utilisation"), nvml.NOT_SUPPORTED)
    site.start(
        [
            FakeGpu("Unified", processes={1: 1}, failing=unified | {"temperature": nvml.NOT_SUPPORTED}),
            FakeGpu("\udcf8\udc95", reserved_gib=2, failing={"temperature_v": nvml.NOT_SUPPORTED}),
            FakeGpu("Sole", compute_mode=nvml.EXCLUSIVE_PROCESS),
            FakeGpu(compute_mode=nvml.PROHIBITED),
        ]
    )
    assert [(gpu["model"], gpu["memory"], gpu["memory_used"], gpu["temperature"]) for gpu in site.gpus()] == [
        ("Unified", psutil.virtual_memory().total, GIB, 61),
        ("unknown model", 46 * GIB, 0, 61),
        ("Sole", 48 * GIB, 0, 61),
    ]
    actors = [probe(n_gpu=0.1, gpu_model="unified"), probe(n_gpu=0.1, gpu_model="sole")]
    assert [list(remote.info(actor).gpus) for actor in actors] == [[0], [2]]
    assert site.gpus()[2]["memory_booked"] == 48 * GIB


def test_gpus_go_by_uuid_once_one_has_failed_even_if_that_is_not_offered(site, machine):
    machine.start("--gpu", 1, env=site.install([FakeGpu()] * 2))
    remote.connect(machine.address, token=machine.token())
    (gpus,), before = site.installed, probe(n_gpu=0.1)
    gpus.change(0, failing=dict.fromkeys(("memory", "memory_v2", "utilisation"), nvml.GPU_IS_LOST))
    until(lambda: probe(n_gpu=0.1).gpus == gpus.gpus[1].uuid, "the worker to notice")
    assert before.gpus == "1" and list(remote.info(probe(n_gpu=0.1)).gpus) == [1]


def test_local_rank_and_cuda_0_both_name_a_ranks_own_gpu_and_the_workers_place_stays_behind(site, machine):
    of_worker = {
        "SLURM_NTASKS": "8",
        "SLURM_PROCID": "5",
        "PMI_RANK": "5",
        "NODE_RANK": "5",
        "SLURM_TMPDIR": "/scratch",
    }
    machine.start("--gpu_num", 2, env=site.install([FakeGpu()] * 2) | of_worker)
    remote.connect(machine.address, token=machine.token())
    envs = remote.broadcast(remote.group(Rank, 2, n_gpu=0.25), "variables")
    for rank, env in enumerate(envs):
        gpus = env["CUDA_VISIBLE_DEVICES"].split(",")
        assert gpus[int(env["LOCAL_RANK"])] == gpus[0] == env["XPARL_JOB_LOCAL_RANK"] == str(rank)
        assert (env["GROUP_RANK"], env["LOCAL_WORLD_SIZE"], env["GROUP_WORLD_SIZE"]) == (str(rank), "1", "2")
        assert of_worker.keys() & env.keys() == {"SLURM_TMPDIR"}
    assert envs[0]["TORCHELASTIC_RUN_ID"] == envs[1]["TORCHELASTIC_RUN_ID"]


@pytest.mark.parametrize("starts_cuda", [False, True])
def test_a_preload_that_starts_cuda_is_named_to_those_who_ask_for_gpus(site, machine, starts_cuda):
    env = site.install([FakeGpu()])
    site.installed[0].add_cuda()
    module = machine.write("early.py", "import ctypes; ctypes.CDLL('libcuda.so.1')" + ".cuInit(0)" * starts_cuda)
    env = env | {"PYTHONPATH": f"{machine.env['PYTHONPATH']}:{module.parent}"}
    machine.start("--gpu_num", 1, "--preload", "early", env=env)
    remote.connect(machine.address, token=machine.token())
    if starts_cuda:
        with pytest.raises(remote.exceptions.ActorDiedError, match="--preload early starts CUDA"):
            probe(n_gpu=1)
    assert probe(n_gpu=0 if starts_cuda else 1).gpus == ("" if starts_cuda else "0")


def test_doctor_names_a_gpu_that_has_stopped_answering(site, machine):
    site.start([FakeGpu()] * 2)
    site.installed[0].change(1, failing=dict.fromkeys(("memory", "memory_v2", "utilisation"), nvml.GPU_IS_LOST))

    def failed_checks():
        findings = json.loads(machine.xparl("doctor", "--json", check=False).stdout)
        return [finding for finding in findings if finding["result"] == "failed"]

    (check,) = until(failed_checks, "doctor to notice")
    assert check["text"] == "GPU 1 does not answer" and "nvidia-smi" in check["fix"]


def test_the_embedded_cluster_has_every_usable_gpu_or_as_many_as_asked(site, machine):
    script = """
        import os, sys, remote

        class Probe:
            def gpus(self):
                return os.environ["CUDA_VISIBLE_DEVICES"]

        remote.connect(**({"gpu_num": int(sys.argv[2])} if sys.argv[2:] else {}))
        print(remote.remote_class(n_gpu=int(sys.argv[1]))(Probe)().gpus())
    """
    env = site.install([FakeGpu(), FakeGpu(mig=True), FakeGpu()])
    result = machine.script(script, 2, env=env)
    assert result.stdout == ",".join(gpu.uuid for gpu in site.installed[0].gpus[::2]) + "\n"
    assert "and 2 GPUs. GPU 1 is in MIG mode" in result.stderr
    assert "no worker has more than 1 GPU" in machine.script(script, 2, 1, env=env, check=False).stderr
    assert "asked for 3 GPU(s), but 2 can be used" in machine.script(script, 1, 3, env=env, check=False).stderr
