"""What an actor finds when it looks through its own process."""

from remote.credentials.tokens import public_key
from remote.protocol import messages as m
from tests.support.console import Console

_LOOK = """
    import gc, re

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


def test_an_actor_of_an_embedded_cluster_has_no_token_in_its_memory_but_its_own(machine):
    machine.write("look.py", _LOOK)
    client = Console(machine, "remote.connect(cpu_num=2, gpu_num=0)", env={"XPARL_TOKEN": "xparl1-owner-" + "a" * 112})
    client("import look; a = start(); a.pid().get(); b = start()")
    assert look(client, "b", "tokens") == [client("b.run('os.environ[\"XPARL_JOB_TOKEN\"]').get()")]
