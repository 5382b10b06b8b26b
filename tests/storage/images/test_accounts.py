from contextlib import suppress

from hypothesis import given
from hypothesis import strategies as st

from kidglove import SandboxError
from kidglove.sandbox.local.accounts import Account, find

PASSWD = b"bad line\nhuge:x:4294967295:0:::\napp:x:1000:100::/home/app:/bin/sh\r\napp:x:0:0:::\n"
GROUP = b"staff:x:50:other,app\nnot:x:51:apple\n"
FIELDS = st.sampled_from(["", "app", "0", "7", "-1", "65536", "4294967295", "٣", "\0", "a,app"])
TABLES = st.lists(st.lists(FIELDS, min_size=4, max_size=7).map(":".join)).map(lambda rows: "\n".join(rows).encode())


def test_users_and_groups_by_name_or_number():
    app = Account("app", 1000, 100, (50, 100), "/home/app")
    assert find("app", PASSWD, GROUP) == find("1000", PASSWD, GROUP) == app
    assert find("app:staff", PASSWD, GROUP) == find("1000:50", PASSWD, GROUP) == app._replace(group=50, groups=(50,))
    assert find("7", b"", b"").ids == (7, 7, ())


@given(FIELDS, FIELDS, TABLES, TABLES)
def test_any_tables_give_usable_ids_or_a_refusal(user, group, passwd, groups):
    with suppress(SandboxError):
        found = find(f"{user}:{group}", passwd, groups)
        assert all(0 <= number < 65536 for number in (found.user, found.group, *found.groups))
        assert "\0" not in found.name + found.home
