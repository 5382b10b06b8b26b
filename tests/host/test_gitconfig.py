import subprocess

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from kidglove.host.gitconfig import is_inert, parse, render


def listed_by_git(content):
    result = subprocess.run(["git", "config", "-z", "--list", "-f", "-"], input=content, capture_output=True)
    if result.returncode:
        return None
    entries = (entry.partition("\n") for entry in result.stdout.decode("utf-8", "surrogateescape").split("\0"))
    return [(key, value if newline else "true") for key, newline, value in entries if key]


def with_plain_blanks(entries):
    """Older versions of git turn each unquoted blank inside a value into a space."""
    return entries and [(key, value.replace("\t", " ").replace("\r", " ")) for key, value in entries]


def runs_of(*pieces):
    return st.lists(st.sampled_from(pieces), max_size=7).map("".join)


noise = runs_of(*'aB1 \t\r\n"\\#;=[].-\vé', "\r\n", "\\\n", "\\n", '\\"', '"a #"')
headers = st.sampled_from(["[a]", "[A.B]", '[a "B.c"]', '[a\t"\\"\\x"]', '[ ""]', "[.]", "[a] b", "[]", "[a ]"])
lines = st.one_of(headers, noise, noise.map("Key = {}".format), noise.map('[s "{}"]k'.format), st.just("flag"))


@settings(max_examples=1000)
@given(st.sampled_from(["", "\ufeff"]), st.lists(lines, max_size=4), st.sampled_from(["\n", "\r\n", " "]))
def test_parse_agrees_with_git(bom, lines, newline):
    content = (bom + newline.join(lines)).encode()
    try:
        entries = parse(content)
    except ValueError:
        entries = None
    assert with_plain_blanks(entries) == with_plain_blanks(listed_by_git(content))


subsections = noise.map(lambda text: text.replace("\n", ""))


@given(st.lists(st.tuples(st.just("a.b") | subsections.map("a.{}.b".format), noise | st.just("\udcff\b"))))
def test_git_reads_back_what_was_rendered(entries):
    content = render(entries)
    assert parse(content) == listed_by_git(content) == entries


@pytest.mark.parametrize("key", ["a.x\n[core].b", "a]b.c", "a.b=c", "a.", "a.1", "a.x\0.b", "sectionless"])
def test_render_refuses_impossible_keys(key):
    with pytest.raises(ValueError):
        render([("user.name", "x"), (key, "x")])


@pytest.mark.parametrize("content", [b'[core "pager\0"]\nname = canary', b'[a]\nb = "canary'])
def test_errors_do_not_quote_the_content(content):
    with pytest.raises(ValueError) as error:
        parse(content)
    assert "canary" not in str(error.value)


def test_what_git_ordinarily_writes_is_inert(tmp_path):
    script = """
        git init -b main first && cd first
        git config user.name A && git config user.email a@example.test && git commit --allow-empty -m a
        git clone . ../second && cd ../second
        git remote add other git@example.test:a/b.git
        git branch --track topic origin/main
        git -c protocol.file.allow=always submodule add "$PWD/../first" sub
        git sparse-checkout set docs
    """
    subprocess.run(["sh", "-ec", script], cwd=tmp_path, check=True, capture_output=True)
    entries = [entry for path in tmp_path.glob("*/.git/config*") for entry in parse(path.read_bytes())]
    assert len(entries) > 15
    assert [entry for entry in entries if not is_inert(*entry)] == []


@pytest.mark.parametrize("url", ["https://example.test/a", "ssh://git@[::1]/a", "[::1]:a", "../a", "."])
def test_plain_urls_are_inert(url):
    assert is_inert("remote.origin.url", url)


@pytest.mark.parametrize("key", ["remote.o.url", "remote.o.pushurl", "branch.b.remote", "submodule.s.url"])
@pytest.mark.parametrize("url", ["ext::sh", "::x", "odd://x", "-u", "ssh://-oX/a", "a@-oX:b", "https://a\nb"])
def test_urls_that_start_programs_are_not(key, url):
    assert not is_inert(key, url)


@pytest.mark.parametrize(
    "key",
    [
        *(
            "core.hooksPath",
            "core.fsmonitor",
            "core.sshcommand",
            "core.pager",
            "core.editor",
            "core.worktree",
        ),
        *("include.path", "includeif.gitdir:/.path", "alias.st", "filter.a.clean", "hook.a.command"),
        *("remote.o.uploadpack", "remote.o.receivepack", "remote.o.vcs", "remote.ext::x.promisor"),
        *("submodule.s.update", "submodule.../x.active", "url.ext::x.insteadof", "branch.b.mergeoptions"),
        *("credential.helper", "core.x.bare", "unknown.setting", "bare"),
    ],
)
def test_everything_else_is_not(key):
    assert not is_inert(key, "!command")
