"""`remote.VectorEnv`, beside Gymnasium's `SyncVectorEnv`."""

import copy
import os
import signal
import threading
from functools import partial

import gymnasium
import numpy as np
import psutil
import pytest
from gymnasium import spaces
from gymnasium.error import ClosedEnvironmentError, ResetNeeded
from gymnasium.vector import AutoresetMode, SyncVectorEnv
from gymnasium.wrappers import vector as wrappers

import remote
from remote.exceptions import ActorDiedError, RemoteSerializeError
from tests.support.environments import Echo, assert_same, every_space
from tests.support.probe import Probe, reached
from tests.support.waiting import until, until_gone

ACTIONS = np.zeros(4, int)


@pytest.fixture(scope="module")
def cluster():
    with remote.connect(cpu_num=3, gpu_num=0) as client:
        yield client


@pytest.fixture
def client(cluster):
    until(lambda: not cluster.actor_num, "earlier tests' actors to end")
    return cluster


def echoes(count, **arguments):
    return [lambda index=index: Echo(index, **copy.deepcopy(arguments)) for index in range(count)]


def play_alike(ours, theirs, steps=25):
    for name in ("observation_space", "action_space", "single_observation_space", "single_action_space", "metadata"):
        assert getattr(ours, name) == getattr(theirs, name)
    assert_same(ours.reset(seed=3, options={"level": 2}), theirs.reset(seed=3, options={"level": 2}))
    theirs.action_space.seed(0)
    results, endings = [], 0
    for _ in range(steps):
        actions = theirs.action_space.sample()
        result, expected = ours.step(actions), theirs.step(actions)
        for info in (result[4], expected[4]):
            info.get("episode", {}).pop("t", None)  # It is the wall time.
        results.append((result, copy.deepcopy(expected)))
        ended = expected[2] | expected[3]
        endings += ended.sum()
        if ended.any() and theirs.metadata["autoreset_mode"] is AutoresetMode.DISABLED:
            assert_same(ours.reset(options={"reset_mask": ended}), theirs.reset(options={"reset_mask": ended}))
    assert endings
    for result, expected in results:  # They are compared only now, since a later step must not change them.
        assert_same(result, expected)


@pytest.mark.parametrize("mode", AutoresetMode)
def test_every_kind_of_space_gives_the_trajectories_of_the_sync_vector_env(client, mode):
    env_fns = echoes(3, observation_space=every_space(), action_space=every_space())
    with remote.VectorEnv(env_fns, actors=2, autoreset_mode=mode.value) as envs:
        play_alike(envs, SyncVectorEnv(env_fns, autoreset_mode=mode), steps=12)


@pytest.mark.parametrize(("name", "mode"), [("CartPole-v1", "NextStep"), ("Pendulum-v1", "SameStep")])
def test_real_environments_give_the_same_under_vector_wrappers(client, name, mode):
    def wrapped(envs):
        envs = wrappers.NormalizeReward(wrappers.RecordEpisodeStatistics(envs))
        return wrappers.NormalizeObservation(envs) if mode == "NextStep" else wrappers.ClipAction(envs)

    env_fns = [partial(gymnasium.make, name, max_episode_steps=15)] * 5
    ours = wrapped(remote.VectorEnv(env_fns, actors=2, autoreset_mode=mode))
    play_alike(ours, wrapped(SyncVectorEnv(env_fns, autoreset_mode=mode)), steps=40)
    ours.close()
    assert not client.actor_num


class Careless(gymnasium.ObservationWrapper):
    """Gives lists and doubles for a space of floats, or else an observation of the wrong shape."""

    is_cut = False

    def observation(self, observation):
        if self.is_cut:
            return observation[:1]
        return observation.tolist() if observation[0] > 0 else observation.astype(float)


def test_observations_are_converted_or_refused_as_gymnasium_does_in_spaces_of_our_own(client):
    env_fns, mode = [lambda: Careless(Echo())] * 4, (spaces.Box(-5, 5, (4, 2)), spaces.Box(-5, 5, (2,)))
    with remote.VectorEnv(env_fns, actors=2, observation_mode=mode) as envs:
        play_alike(envs, SyncVectorEnv(env_fns, observation_mode=mode))
        envs.set_attr("is_cut", [False, False, True, True])
        with pytest.raises(ValueError, match=r"(?s)shape.*environments 2 to 3"):
            envs.step(ACTIONS)


def test_the_rest_of_the_interface_agrees_and_bad_input_changes_nothing(client):
    env_fns = [lambda n=n: Echo(n, spaces.Box(0, n + 1, (2,))) for n in range(4)]
    theirs = SyncVectorEnv(env_fns, observation_mode="different")
    with remote.VectorEnv(env_fns, actors=2, observation_mode="different") as ours:
        for too_early in (partial(ours.step, ACTIONS), partial(ours.reset, options={"reset_mask": np.arange(4) < 2})):
            with pytest.raises(ResetNeeded, match="not been reset"):
                too_early()
        play_alike(ours, theirs)
        for error, text, mistake in [
            (ValueError, "each of 4 environments, not 3", lambda: ours.step(ACTIONS[:3])),
            (TypeError, "iterate", lambda: ours.step(1)),
            (RemoteSerializeError, "lock", lambda: ours.step([0, 0, 0, threading.Lock()])),
            (RemoteSerializeError, "lock", lambda: ours.reset(options={"lock": threading.Lock()})),
            (ValueError, "each of 4", lambda: ours.reset(seed=[1, 2])),
            (TypeError, "booleans", lambda: ours.reset(options={"reset_mask": ACTIONS})),
            (ValueError, "at least one", lambda: ours.reset(options={"reset_mask": ACTIONS > 0})),
            (ValueError, "each of 4", lambda: ours.set_attr("index", [1])),
            (AttributeError, "from environment [02]", lambda: ours.get_attr("missing")),
            (TypeError, "cannot be copied", lambda: copy.deepcopy(ours)),
        ]:
            with pytest.raises(error, match=text):
                mistake()
        for use in [
            lambda envs: envs.step([0, 1, 2, 0]),
            lambda envs: envs.step(np.arange(8, dtype=np.int8)[::2]),
            lambda envs: envs.reset(seed=[5, None, 7, 8], options={"reset_mask": np.arange(4) > 0, "level": 1}),
            lambda envs: envs.step(ACTIONS),
            lambda envs: (envs.render(), envs.render_mode, envs.np_random_seed, envs.num_envs),
            lambda envs: [generator.bit_generator.state for generator in envs.np_random],
            lambda envs: (envs.set_attr("index", (9, 8, 7, 6)), envs.call("scaled", 2, offset=1)),
            lambda envs: (envs.set_attr("index", 1), envs.get_attr("index")),
        ]:
            assert_same(use(ours), use(theirs))


def test_it_takes_the_actors_that_have_room_and_frees_them_on_close(client, tmp_path, capfd):
    other = Probe.options(n_cpu=1)()
    envs = remote.VectorEnv(echoes(5, closes_in=tmp_path), autoreset_mode="Disabled")
    assert envs.num_actors == 2 and "on 2 of 3 actors" in capfd.readouterr().err
    processes = [psutil.Process(pid) for pid in envs.call("pid")]
    assert processes == [processes[0]] * 2 + [processes[2]] * 3
    envs.reset(seed=0)
    with pytest.raises(ResetNeeded, match="reset_mask"):
        for _ in range(20):
            envs.step([0] * 5)
    envs.close()
    envs.close()
    assert client.actor_num == 1 and [path.read_text() for path in tmp_path.glob("*.closed")] == ["x"] * 5
    until_gone(processes)
    with pytest.raises(ClosedEnvironmentError):
        envs.reset()
    remote.destroy(other)


def test_dropping_it_closes_the_environments(client, tmp_path):
    remote.VectorEnv(echoes(2, closes_in=tmp_path), actors=1)
    until(lambda: not client.actor_num and len(list(tmp_path.glob("*.closed"))) == 2)


def test_an_error_names_its_environment_and_a_reset_recovers_unless_the_actor_died(client, tmp_path):
    envs = remote.VectorEnv(echoes(4, closes_in=tmp_path), actors=2)
    envs.reset()
    envs.set_attr("trouble", [[], [], [], [KeyError("lost")]])
    with pytest.raises(KeyError, match=r"(?s)in _run_trouble.*The error is from environment 3\.$"):
        envs.step(ACTIONS)
    with pytest.raises(ResetNeeded, match="last step failed"):
        envs.step(ACTIONS)
    envs.reset(seed=0)
    envs.step(ACTIONS)

    envs.set_attr("trouble", [[], [], [3], []])
    for use in (partial(envs.step, ACTIONS), envs.reset):
        with pytest.raises(ActorDiedError, match=r"(?s)code 3.*environments 2 to 3\.$"):
            use()
    envs.close()
    assert not client.actor_num and sorted(path.stem for path in tmp_path.glob("*.closed")) == ["0", "1"]


def test_after_ctrl_c_closing_ends_a_stuck_actor_and_raises_an_environments_error(client, tmp_path):
    def interrupt():  # Any sooner, the second actor might not have been sent its step.
        until(lambda: reached(tmp_path / "gate") and reached(tmp_path / "open"))
        os.kill(os.getpid(), signal.SIGINT)

    envs = remote.VectorEnv(echoes(4, closes_in=tmp_path), actors=2)
    envs.reset()
    (tmp_path / "open").touch()
    envs.set_attr("trouble", [[tmp_path / "gate"], [], [OSError("cannot close"), tmp_path / "open"], []])
    with pytest.raises(KeyboardInterrupt):
        threading.Thread(target=interrupt).start()
        envs.step(ACTIONS)
    with pytest.raises(ResetNeeded, match="interrupted"):
        envs.step(ACTIONS)
    with pytest.raises(OSError, match="cannot close"):
        envs.close()
    assert envs.closed and not client.actor_num
    assert sorted(path.stem for path in tmp_path.glob("*.closed")) == ["2", "3"]


@pytest.mark.parametrize(
    ("last", "error", "text"),
    [
        (lambda: 1 / 0, ZeroDivisionError, "from environment 1"),
        (partial(Echo, action_space=spaces.Discrete(9)), RuntimeError, "environment 1 has the action space"),
        (partial(Echo, 1, spaces.Box(0, 9, (2,))), RuntimeError, 'observation_mode="different"'),
    ],
)
def test_a_failed_start_closes_what_was_built(client, tmp_path, last, error, text):
    with pytest.raises(error, match=text):
        remote.VectorEnv([*echoes(1, closes_in=tmp_path), last], actors=1)
    assert not client.actor_num and (tmp_path / "0.closed").exists()


@pytest.mark.parametrize(
    ("env_fns", "options", "text"),
    [
        ("CartPole-v1", {}, "list of functions"),
        (Echo, {}, "list of functions"),
        ([], {}, "at least one"),
        ([Echo], {"actors": 2}, "at most the number"),
        ([Echo], {"actors": 0}, "1 or more"),
        ([Echo], {"autoreset_mode": "never"}, "AutoresetMode"),
        ([Echo], {"observation_mode": "any"}, "observation_mode"),
        ([Echo], {"max_restarts": 1}, "max_restarts"),
        ([Echo], {"max_concurrency": 2}, "max_concurrency"),
    ],
)
def test_bad_arguments_are_refused_before_an_actor_starts(client, env_fns, options, text):
    with pytest.raises((TypeError, ValueError), match=text):
        remote.VectorEnv(env_fns, **options)
    assert not client.actor_num
