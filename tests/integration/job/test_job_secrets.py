"""What an actor finds when it looks through its own process."""

from remote.credentials.tokens import public_key
from remote.protocol import messages as m
from tests.support.console import Console

_LOOK = """
    import contextlib, gc, os, re, time, psutil

    def listener_secrets():
        from remote.job_protocol.messages import Spawn
        return [each.listener_secret.hex() for each in gc.get_objects() if isinstance(each, Spawn)]

    def tokens():
        found = set()
        with open("/proc/self/maps") as maps, open("/proc/self/mem", "rb", 0) as memory:
            for start, end in re.findall(r"^(\\w+)-(\\w+) rw-p \\w+ 00:00 ", maps.read(), re.MULTILINE):
                try:
                    memory.seek(int(start, 16))
                    data = memory.read(int(end, 16) - int(start, 16))
                    found.update(re.findall(rb"xparl1-[a-z]+-[a-z2-7]{112}", data))
                except OSError:
                    pass
        return [token.decode() for token in found]

    def life():
        descriptors = [os.path.realpath(f"/proc/self/fd/{fd}") for fd in os.listdir("/proc/self/fd")]
        return {
            "keeper": os.getppid(),
            "tokens": tokens(),
            "own_token": os.environ["XPARL_JOB_TOKEN"],
            "secrets": len(listener_secrets()),
            "signals": re.findall(r"Sig(?:Ign|Cgt|Blk).*", open("/proc/self/status").read()),
            "pipes": sum("pipe:" in name for name in descriptors),
        }

    def lives_until_a_keeper_serves_twice(start, destroy):
        lives = []
        while len({each["keeper"] for each in lives}) == len(lives):
            assert len(lives) < 20
            actor = start()
            lives.append(actor.run('__import__("look").life()').get())
            destroy(actor)
        return lives

    def start_after_killing_the_spare(start, destroy):
        for _ in range(20):
            actor = start()
            keeper = psutil.Process(actor.pid().get()).parent()
            destroy(actor)
            with contextlib.suppress(psutil.NoSuchProcess):  # On a slow machine, the keeper may have left already.
                while not (spares := keeper.children()):
                    time.sleep(0.005)
                spares[0].kill()
                while spares[0].status() != psutil.STATUS_ZOMBIE:
                    time.sleep(0.005)
            actor = start()
            if psutil.Process(actor.pid().get()).parent() == keeper:
                return True
            destroy(actor, force=True)
"""


def look(client, actor, function):
    return client(f"{actor}.run('__import__(\"look\").{function}()').get()")


def test_each_attempt_listens_with_a_key_of_its_own(machine):
    machine.start("--cpu_num", 2)
    machine.write("look.py", _LOOK)
    client = Console(machine, env={"XPARL_TRANSPORT": "tcp"})
    client("import look; a, b = start(name='a', max_restarts=1), start(name='b')")
    secrets = look(client, "a", "listener_secrets") + look(client, "b", "listener_secrets")
    client.error("a.run('die(\"exit\")').get()")
    secrets += look(client, "a", "listener_secrets")
    keys = [public_key(bytes.fromhex(secret)) for secret in secrets]
    route = machine.ask(m.FindActor("a"), m.Actor).route
    assert len({route.worker.key, *keys}) == 4 and route.place.key == keys[2]


def test_an_actor_inherits_nothing_from_the_earlier_actors_of_its_keeper(machine):
    machine.write("look.py", _LOOK)
    client = Console(machine, "remote.connect(cpu_num=2, gpu_num=0)")
    client("import look")
    lives = client("look.lives_until_a_keeper_serves_twice(start, remote.destroy)")
    for life in lives:
        assert life["tokens"] == [life["own_token"]] and life["secrets"] == 1
        assert life["signals"] == lives[0]["signals"] and life["pipes"] == lives[0]["pipes"]


def test_an_actor_starts_although_the_process_that_was_forked_for_it_has_died(machine):
    machine.write("look.py", _LOOK)
    client = Console(machine, "remote.connect(cpu_num=2, gpu_num=0)")
    client("import look")
    assert client("look.start_after_killing_the_spare(start, remote.destroy)")


def test_an_actor_of_an_embedded_cluster_has_no_token_in_its_memory_but_its_own(machine):
    machine.write("look.py", _LOOK)
    client = Console(machine, "remote.connect(cpu_num=2, gpu_num=0)", env={"XPARL_TOKEN": "xparl1-owner-" + "a" * 112})
    client("import look; a = start(); a.pid().get(); b = start()")
    assert look(client, "b", "tokens") == [client("b.run('os.environ[\"XPARL_JOB_TOKEN\"]').get()")]
