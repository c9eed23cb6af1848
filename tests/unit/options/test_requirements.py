"""The `packages` option: requirements, and the files that hold them."""

import codecs

import msgspec
import pytest

from remote.options import actor_options
from remote.protocol.records import JobSpec
from remote.resources import Resources


def checked(value):
    return actor_options.check({"packages": value})["packages"]


def test_equal_sets_have_one_spelling():
    assert checked(["Scikit_Learn >= 1.4", "timm==1.0.9", "timm == 1.0.9"]) == ("scikit-learn>=1.4", "timm==1.0.9")
    assert checked([]) == ()


@pytest.mark.parametrize(
    "text",
    [
        "ray[tune]<3,>=2",
        'tomli; python_version < "3.11"',
        "git+ssh://git@example.org/a.git@v1",
        "git+https://example.org/a.git@v1#egg=a",
        "https://example.org/a-1-py3-none-any.whl",
        "a @ file:///wheels/a-1-py3-none-any.whl",
    ],
)
def test_what_pip_takes_is_kept_and_fits_in_a_message(text):
    spec = JobSpec("job", "job", Resources(), packages=checked([text]))
    assert [each.replace(" ", "") for each in spec.packages] == [text.replace(" ", "")]
    assert msgspec.msgpack.decode(msgspec.msgpack.encode(spec), type=JobSpec) == spec


@pytest.mark.parametrize(
    ("value", "said"),
    [
        ("timm==1.0.9", r"write \['timm==1.0.9'\]"),
        ("absent.txt", "absent.txt cannot be read"),
        (["timm=1.0"], "not a requirement"),
        (["numpy pandas"], "not a requirement"),
        ([""], "not a requirement"),
        (["timm --no-deps"], "not a requirement"),
        (["timm\n--no-deps"], "not a requirement"),
        (["timm; echo hello"], "not a requirement"),
        (["a @ https://example.org/${NAME}.whl"], "no variables"),
        (["--upgrade"], "--upgrade is a flag"),
        (["-r requirements.txt"], "-r is a flag"),
        (["--extra-index-url=https://example.org"], "Set UV_EXTRA_INDEX_URL"),
        (["-e ."], "editable"),
        (["./mine"], "a path on this machine"),
        (["a-1-py3-none-any.whl"], "a path on this machine"),
        (["a @ file:///croot/a/work"], "is a folder"),
        ([f"a{number}" for number in range(2001)], "over the limit"),
    ],
)
def test_a_mistake_is_explained(value, said):
    with pytest.raises(ValueError, match=said):
        checked(value)


@pytest.mark.parametrize("value", [3, {"timm": "1.0"}, [3], b"timm"])
def test_a_value_of_another_type_is_refused(value):
    with pytest.raises(TypeError, match="packages must"):
        checked(value)


def test_a_password_is_refused_without_being_shown():
    with pytest.raises(ValueError, match="netrc") as raised:
        checked(["a @ https://ann:hunter2@example.org/a.whl"])
    assert "hunter2" not in str(raised.value)


@pytest.mark.parametrize("line", ["--no-deps", "a\n--no-deps"])
def test_a_message_cannot_hold_a_flag(line):
    spec = JobSpec("job", "job", Resources(), packages=(line,))
    with pytest.raises(msgspec.ValidationError):
        msgspec.msgpack.decode(msgspec.msgpack.encode(spec), type=JobSpec)


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize(
    ("mark", "encoding"),
    [
        (b"", "utf-8"),
        (b"", "cp1252"),
        (codecs.BOM_UTF8, "utf-8"),
        (codecs.BOM_UTF16_LE, "utf-16-le"),
        (codecs.BOM_UTF16_BE, "utf-16-be"),
    ],
)
def test_a_file_is_read_however_it_was_saved(tmp_path, mark, encoding, newline):
    lines = ["a==1  # café", "", " \t", "# note \\", "b==2 \\", "  --hash=sha256:ab \\", "  --hash=sha256:cd", "\tc"]
    (tmp_path / "needs").write_bytes(mark + newline.join(lines).encode(encoding))
    assert checked(str(tmp_path / "needs")) == ("a==1", "b==2 --hash=sha256:ab --hash=sha256:cd", "c")


def test_a_file_includes_others_relative_to_itself(tmp_path, monkeypatch):
    (tmp_path / "sub").mkdir()
    (tmp_path / "sub/dev.txt").write_text("-r base.txt\nb")
    (tmp_path / "sub/base.txt").write_text("a")
    monkeypatch.chdir(tmp_path)
    assert checked(["c", "sub/dev.txt"]) == ("a", "b", "c")
    (tmp_path / "sub/base.txt").write_text("a\n--requirement dev.txt")
    with pytest.raises(ValueError, match=r"base.txt, line 2: .*dev.txt includes itself"):
        checked(tmp_path / "sub/dev.txt")
