from contextlib import closing

from remote.master.store import Store
from remote.wire import messages as m
from remote.wire.credentials import password_key
from tests.support.decisions import Rig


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


def test_neither_another_user_nor_a_job_can_revoke_a_key():
    rig = Rig()
    worker, key = rig.worker(), key_of(rig.owner)
    rig.owner.attach().submit("a")
    for who in (rig.member("ann"), rig.connect(worker.got(m.Launch)[0].secret)):
        assert isinstance(who.ask(m.RevokeMonitorKey("root")), m.Refused)
    assert "no token" in rig.owner.ask(m.RevokeMonitorKey("nobody")).text
    assert opens(rig, key) == [True]
