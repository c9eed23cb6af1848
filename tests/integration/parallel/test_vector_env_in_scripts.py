"""`remote.VectorEnv` in whole programs: on other hosts, and without Gymnasium."""

from tests.support.hosts import Network


def test_a_scripts_own_environment_runs_on_two_other_hosts(tmp_path):
    with Network(tmp_path) as network:
        head, *nodes = map(network.host, ("head", "left", "right"))
        head.start("--cpu_num", 0)
        for node in nodes:
            node.join(head, "--cpu_num", 1)
        result = head.script("""
            import socket
            import gymnasium
            from gymnasium.utils.env_checker import data_equivalence
            import remote

            class Scaled(gymnasium.RewardWrapper):
                def reward(self, reward):
                    return SCALE * reward

                def host(self):
                    return socket.gethostname()

            gymnasium.register("Short-v0", "gymnasium.envs.classic_control:CartPoleEnv", max_episode_steps=4)
            env_fns, SCALE = [lambda: Scaled(gymnasium.make("Short-v0"))] * 4, 0
            remote.connect()
            ours, theirs = remote.VectorEnv(env_fns), gymnasium.vector.SyncVectorEnv(env_fns)
            assert data_equivalence(ours.reset(seed=1), theirs.reset(seed=1), exact=True)
            for SCALE in range(10):
                assert data_equivalence(ours.step([0, 1, 1, 0]), theirs.step([0, 1, 1, 0]), exact=True)
            print(*sorted(ours.call("host")))
            remote.disconnect()
            ours.close()
        """)
    assert result.stdout == "left left right right\n"


def test_a_program_that_ends_closes_its_environments(machine):
    machine.script("""
        from pathlib import Path
        import remote
        from tests.support.environments import Echo

        remote.connect()
        envs = remote.VectorEnv([lambda n=n: Echo(n, closes_in=Path.cwd()) for n in range(2)], actors=1)
    """)
    assert len(list(machine.project.glob("*.closed"))) == 2 and machine.processes() == []


def test_without_gymnasium_only_making_one_fails(machine):
    result = machine.script("""
        import sys
        sys.modules["gymnasium"] = None
        from remote import *
        try:
            VectorEnv([print])
        except ImportError as error:
            print(error)
    """)
    assert "needs Gymnasium" in result.stdout
