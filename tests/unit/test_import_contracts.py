from tests.support.import_contracts import foreign_private_names


def test_only_another_packages_private_names_are_found(tmp_path):
    sources = {
        "low/store.py": "def _helper(): ...\nclass Store:\n    def __init__(self):\n        self._rows = []\n",
        "low/user.py": "from top.low.store import _helper\nstore._rows\n",
        "high/user.py": "from top.low.store import Store, _helper\nStore()._rows\nsys._getframe()\n",
    }
    for name, source in sources.items():
        (tmp_path / "top" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "top" / name).write_text(source)
    user = tmp_path / "top/high/user.py"
    assert foreign_private_names(tmp_path / "top") == [f"{user}:1: _helper", f"{user}:2: _rows"]
