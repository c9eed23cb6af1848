import shutil
from contextlib import closing
from pathlib import Path

from remote.credentials.tokens import derive, keys_of, password_key, public_key
from remote.master.state.store import Store
from remote.protocol import messages as m
from tests.support.decisions import Rig, needs


def key_of(who):
    return who.ask(m.GetMonitorKey()).key


def opens(rig, *keys):
    viewers = rig.owner.ask(m.GetViewers()).by_digest
    return [password_key(key.encode()) in viewers for key in keys]


def test_a_revoked_key_stays_void_after_a_restart_and_the_token_gets_a_new_one(tmp_path):
    with closing(Store(tmp_path / "master.db")) as store:
        rig = Rig(store)
        ann = rig.member("ann")
        owners, first = key_of(rig.owner), key_of(ann)
        assert ann.ask(m.RevokeMonitorKey()) == m.Done()
        second = key_of(ann)
        assert rig.owner.ask(m.RevokeMonitorKey("ann")) == m.Done()
        assert opens(Rig(store), owners, first, second, key_of(ann)) == [True, False, False, True]


def test_a_key_from_format_1_still_opens_and_no_job_can_work_it_out(tmp_path):
    shutil.copy(Path(__file__).parents[1] / "state" / "samples/format_1.db", tmp_path / "master.db")
    with closing(Store(tmp_path / "master.db")) as store:
        rig = Rig(store)
        old_call_secret = derive(store.secret(), f"calls/{public_key(rig.owner.secret).hex()}")
        worker = rig.worker("new")
        rig.owner.attach("newcomer").submit("a", needs(cpu=1, host="new"))
        (call_secret,) = (launch.call_secret for launch in worker.got(m.Launch) if launch.spec.id == "a")
        old_key, jobs_guess = (derive(secret, "monitor")[:20].hex() for secret in (old_call_secret, call_secret))
        assert opens(rig, old_key, jobs_guess) == [True, False]
        (owner,) = (who for who in worker.got(m.Registered)[0].principals if who.role == "owner")
        assert owner.keys == (*keys_of(rig.owner.secret), *keys_of(call_secret))


def test_neither_another_user_nor_a_job_can_revoke_a_key():
    rig = Rig()
    worker, key = rig.worker(), key_of(rig.owner)
    rig.owner.attach().submit("a")
    for who in (rig.member("ann"), rig.connect(worker.got(m.Launch)[0].secret)):
        assert isinstance(who.ask(m.RevokeMonitorKey("root")), m.Refused)
    assert "no token" in rig.owner.ask(m.RevokeMonitorKey("nobody")).text
    assert opens(rig, key) == [True]
