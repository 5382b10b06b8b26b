"""The log in which sandboxes share what they know of live folders."""

from pathlib import Path

import pytest

from kidglove import KidgloveError
from kidglove.workspace import records
from kidglove.workspace.records import OWN, TAINTED, Records


def log():
    return Path(records.folder(), "records.jsonl")


def test_each_client_sees_the_others_changes_also_after_the_log_is_written_anew(tmp_path):
    one, other = Records(), Records()
    one.put(OWN, f"{tmp_path}/\udcff\n", "a")
    other.put(OWN, f"{tmp_path}/gone/.env", "b")
    other.compact()
    one.put(TAINTED, "blob", True)
    other.catch_up()
    for each in (one, other, Records()):
        assert (each[OWN], each[TAINTED]) == ({f"{tmp_path}/\udcff\n": "a"}, {"blob": True})


def test_a_line_that_was_cut_short_loses_no_other():
    Records().put(TAINTED, "before", True)
    with log().open("ab") as file:
        file.write(b'["tainted", "cu')
    Records().put(TAINTED, "after", True)
    assert set(Records()[TAINTED]) == {"before", "after"}


def test_version_1_opens_and_a_later_one_is_refused():
    log().write_text('{"version": 1}\n["own", "/w/.env", "d"]\n["own", "/w/k", "e"]\n["own", "/w/k", null]\n')
    assert Records()[OWN] == {"/w/.env": "d"}
    log().write_text('{"version": 2}\n')
    with pytest.raises(KidgloveError, match="newer kidglove"):
        Records()
