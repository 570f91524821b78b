"""Who can take part in a run, and who can read its folder."""

import logging
import re
import stat
import traceback

import psutil
import pytest

from ampgrad.elastic import _secret
from ampgrad.elastic.__main__ import main
from tests.elastic.support import TX, assert_one_model, join, replica, side_by_side


@pytest.fixture
def secret(tmp_path, capsys):
    main([str(path := tmp_path / "secret")])
    assert path.read_text().strip() not in capsys.readouterr().out
    return path


def test_the_command_makes_a_new_private_secret_and_replaces_none(secret):
    assert stat.S_IMODE(secret.stat().st_mode) == 0o600
    text = secret.read_text()
    assert re.fullmatch("[0-9a-f]{64}\n", text)
    with pytest.raises(SystemExit, match="exists, and a run may need it"):
        main([str(secret)])
    with pytest.raises(SystemExit, match="cannot be written"):
        main([str(secret.parent / "absent" / "secret")])
    main([str(other := secret.with_name("other"))])
    assert secret.read_text() == text != other.read_text()


@pytest.mark.parametrize("form", ["{}", "{}\r\n", "\ufeff{}\n\n", "  {} \n"])
def test_a_secret_that_was_pasted_or_saved_again_is_the_same(secret, form):
    key = _secret.read(secret).transport_key
    secret.write_bytes(form.format(secret.read_text().strip().upper()).encode())
    assert _secret.read(secret).transport_key == key


def test_a_bad_secret_names_its_fix_and_is_never_shown(tmp_path, secret):
    text = secret.read_text().strip()

    def refuse(given, fix):
        with pytest.raises((ValueError, OSError, TypeError), match=fix) as caught:
            join(tmp_path / "run", TX, secret=given)
        assert text[:60] not in "".join(traceback.format_exception(caught.value))

    refuse(text, "Pass a secret's path")
    refuse(text.encode(), "Pass the path of its file")
    secret.chmod(0o644)
    refuse(secret, "chmod 600")
    secret.chmod(0o600)
    for content in b"", text[:60].encode(), text.encode("utf-16"), f"key={text}".encode():
        secret.write_bytes(content)
        refuse(secret, "64 hexadecimal digits")


@pytest.mark.slow
def test_a_wrong_secret_or_none_is_refused_and_nobody_waits(tmp_path, secret, caplog):
    caplog.set_level(logging.DEBUG)
    address, refusals = tmp_path / "run", []
    main([str(wrong := tmp_path / "wrong")])

    def tries(run):
        for given in (wrong, None) * (run.steps == 5):
            with pytest.raises(PermissionError, match="has another secret"):
                join(address, TX, min_replicas=2, secret=given)
            refusals.append(given)

    # Any wait for the stranger would outlast the timeout.
    settings = {"secret": secret, "lockstep": True, "grace": 600}
    first, second = (
        replica(address, 0, 12, TX, tries, **settings),
        replica(address, 1, 12, **settings),
    )
    assert_one_model(results := side_by_side(first, second))
    assert (len(refusals), results[0][2].members) == (2, (0, 1))
    assert secret.read_text().strip() not in caplog.text


def test_a_folder_that_others_can_open_shows_them_nothing(tmp_path):
    for folder in tmp_path, tmp_path / "keys", tmp_path / "members":
        folder.mkdir(exist_ok=True)
        folder.chmod(0o755)
    with join(tmp_path, TX) as run:
        run.start()
        assert [x.stat().st_mode & 0o077 for x in tmp_path.iterdir()] == [0, 0]
        stored = b"".join(x.read_bytes() for x in tmp_path.glob("*/*") if x.suffix != ".draft")
        listening = [x for x in psutil.Process().net_connections() if x.status == "LISTEN"]
    assert not re.search(rb"127\.0\.0\.1|float32", stored)
    assert {x.laddr.ip for x in listening} == {"127.0.0.1"}
    assert not list((tmp_path / "members").iterdir())


def test_a_new_folder_is_private(tmp_path):
    with join(tmp_path / "new", TX):
        assert stat.S_IMODE((tmp_path / "new").stat().st_mode) == 0o700


def test_a_home_that_cannot_hold_the_secret_names_the_fix(etcd, secret, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", str(secret))
    with pytest.raises(OSError, match="Set XDG_STATE_HOME"):
        join(etcd.address, TX)


def test_a_link_in_place_of_the_private_folder_is_refused(tmp_path):
    (tmp_path / "elsewhere").mkdir()
    (tmp_path / "keys").symlink_to(tmp_path / "elsewhere")
    with pytest.raises(PermissionError, match="would not be private"):
        join(tmp_path, TX)
    assert not list((tmp_path / "elsewhere").iterdir())
