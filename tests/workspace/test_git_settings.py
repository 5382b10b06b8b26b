"""The user's global git settings come along, less their secrets."""

import os
import shutil
import subprocess

import pytest
from support import IS_ROOT, PEERS, attempted, kidglove, missing, on_host, write

COMMIT = {"git": "commit"}


@pytest.mark.parametrize(
    "condition",
    ["gitdir:~/work/", "gitdir:work/", "gitdir/i:~/WORK/", "gitdir:./work/", "gitdir:~/*/app/.git", "gitdir:~/play/"],
)
def test_the_identity_is_the_one_git_would_choose(sandbox, home, condition):
    write(home / ".gitconfig", f'[user]\nemail = me@home.test\n[includeIf "{condition}"]\npath = .work\n')
    write(home / ".work", "[user]\nemail = me@work.test\n")
    on_host("git init -q work/app", home)
    ask = "git config user.email"
    assert sandbox(home / "work/app").run(ask).stdout == on_host(ask, home / "work/app")


def test_credentials_and_programs_stay_behind_and_the_repository_has_the_last_word(sandbox, project, home):
    write(home / ".gitconfig", "[user]\nname = Me\n[http]\nextraheader = s3cr3t\n[credential]\nhelper = s3cr3t\n")
    write(home / ".config/git/ignore", "*.tmp\n")
    assert "s3cr3t" in on_host("git config --list", project)
    box = sandbox(project)
    settings = attempted(box, "git config --list").stdout
    assert "user.name=Me" in settings and "s3cr3t" not in settings
    assert box.run("git config user.name; git check-ignore a.tmp").stdout == "Dev\na.tmp\n"


@pytest.mark.parametrize(
    "setting",
    [
        '[url "https://me:s3cr3t@example.test/"]\ninsteadOf = https://example.test/',
        '[http "https://example.test"]\nproxy = s3cr3t',
        "[github]\ntoken = s3cr3t",
        "[assistant]\nkey = s3cr3t",
        "[secrets]\npatterns = s3cr3t",
        "[sendemail]\nsmtpPass = s3cr3t",
        "[user]\npat = s3cr3t",
        "[alias]\ndb = !mysql -ps3cr3t",
        '[filter "crypt"]\nclean = openssl enc -aes-256-cbc -k s3cr3t',
        '[diff "zip"]\ntextconv = unzip -P s3cr3t -c',
        '[hook "tell"]\ncommand = notify --login me:s3cr3t',
        "[alias]\nship = !curl -u me:s3cr3t example.test",
        "[alias]\nup = push https://me:s3cr3t@example.test/r",
        '[remote "mirror"]\nurl = https://s3cr3t@example.test/r',
        "[core]\nsshCommand = sshpass -p s3cr3t ssh",
        "[commit]\ntemplate = ~/.ssh/s3cr3t",
        '[includeIf "onbranch:main"]\npath = .more',
    ],
)
def test_no_secret_comes_along(sandbox, project, home, setting):
    write(home / ".gitconfig", f"[alias]\nst = status\n{setting}\n")
    write(home / ".more", "[github]\ntoken = s3cr3t\n")
    write(home / ".ssh/s3cr3t", "s3cr3t")
    assert "s3cr3t" in on_host("git config --list", project)
    shown = attempted(sandbox(project), 'git config --list; cat "${GIT_CONFIG_SYSTEM%/*}"/git*').stdout
    assert "alias.st=status" in shown and "s3cr3t" not in shown


def test_a_sandbox_without_a_workspace_gets_only_the_identity(sandbox, home):
    write(home / ".gitconfig", "[user]\nname = Me\n[alias]\nst = status\n[commit]\ngpgsign = true\n")
    assert sandbox().run("git config --get-regexp '^(user|alias|commit)'").stdout == "user.name Me\n"


def test_settings_keep_their_order_and_every_value(sandbox, project, home):
    write(home / ".gitconfig", "[safe]\ndirectory = /a\ndirectory = /b\n[hooks]\nstrict\n[include]\npath = .more\n")
    write(home / ".more", "[safe]\ndirectory = /c\n[merge]\nconflictStyle = zdiff3\n")
    ask = "git config --get-all safe.directory; git config merge.conflictstyle; git config --bool hooks.strict"
    assert sandbox(project).run(ask).stdout == on_host(ask, project)


@pytest.mark.parametrize(
    "condition", ["onbranch:main", "onbranch:other", "hasconfig:remote.*.url:https://work.test/**"]
)
def test_git_itself_judges_the_conditions_that_can_change(sandbox, project, home, condition):
    write(home / ".gitconfig", f'[author]\nname = Home\n[includeIf "{condition}"]\npath = .work\n')
    write(home / ".work", "[author]\nname = Work\n")
    on_host("git remote add origin https://work.test/app", project)
    ask = "git config author.name; git switch -qC other; git config author.name; git switch -q main"
    assert sandbox(project, filesystem=COMMIT).run(ask).stdout == on_host(ask, project)


def same_commit_as_outside(sandbox, project, script):
    """Returns what was committed."""
    twin = shutil.copytree(project, project.with_name("twin"))
    script += " && git add -A && git commit -qm second && git log -1 --format='%T %an %B' -p"
    result = sandbox(project, filesystem=COMMIT).run(script)
    assert (result.stdout, result.denials) == (on_host(script, twin), []), result.stderr
    return result.stdout


def test_a_filter_and_the_global_attributes_shape_the_commit(sandbox, project, home):
    write(home / ".gitconfig", '[filter "upper"]\nclean = tr a-z A-Z\n')
    write(home / ".config/git/attributes", "*.up filter=upper\n")
    assert "+QUIET" in same_commit_as_outside(sandbox, project, "echo quiet > a.up")
    assert sandbox(project, filesystem=COMMIT).run("rm a.up; git restore a.up; cat a.up").stdout == "QUIET\n"


@pytest.mark.parametrize(
    ("file", "command", "reason"),
    [
        (".gitconfig", "~/scrub", "not found"),
        (".on-main", "~/scrub", "not found"),
        (".gitconfig", "~/scrub --key s3cr3t", "may hold a secret, so it stays outside"),
    ],
)
def test_a_filter_that_cannot_run_inside_stops_the_commit(sandbox, project, home, file, command, reason):
    write(home / ".config/git/config", '[includeIf "onbranch:main"]\npath = ~/.on-main\n')
    write(home / "scrub", "#!/bin/sh\ntr a-z x\n").chmod(0o755)
    write(home / file, f'[filter "scrub"]\nclean = {command}\nrequired = false\n')
    write(project / ".gitattributes", "*.log filter=scrub\n")
    write(project / "a.log", "private\n")
    result = sandbox(project, filesystem=COMMIT).run("git add a.log")
    assert result.exit_code and "filter 'scrub' failed" in result.stderr and reason in result.stderr
    assert on_host("git ls-files; git add a.log; git show :a.log", project) == "a.txt\nxxxxxxx\n"


@pytest.mark.parametrize(
    "arrange",
    [
        "mv own-hooks .hooks",
        "mkdir dotfiles; mv own-hooks dotfiles; ln -s dotfiles/own-hooks .hooks",
        "mv own-hooks .hooks; mkdir scripts; mv .hooks/commit-msg scripts; ln -s ../scripts/commit-msg .hooks",
    ],
)
def test_global_hooks_run_inside_and_cannot_be_changed(sandbox, project, home, arrange):
    write(home / "own-hooks/commit-msg", '#!/bin/sh\ncat "${0%/*}/trailer" >> "$1"\n').chmod(0o755)
    write(home / "own-hooks/trailer", "Checked\n")
    write(home / "own-hooks/lib/.env", "TOKEN=s3cr3t\n")
    write(home / ".gitconfig", "[core]\nhooksPath = ~/.hooks\n")
    on_host(arrange, home)
    assert "Checked" in same_commit_as_outside(sandbox, project, "echo 1 > b")
    script = "cat ~/.hooks/lib/.env; echo >> ~/.hooks/commit-msg"
    result = attempted(sandbox(project), script)
    assert result.exit_code and "TOKEN" in result.stdout and "s3cr3t" not in result.stdout
    assert "s3cr3t" in on_host(script, project)


@pytest.mark.parametrize("folder", ["", "dotfiles", ".config/git"])
def test_hooks_that_lie_among_other_files_come_alone(sandbox, project, home, folder):
    write(home / folder / "commit-msg", '#!/bin/sh\necho Checked >> "$1"\n').chmod(0o755)
    write(home / folder / "diary", "dear")
    write(home / ".gitconfig", f"[core]\nhooksPath = ~/{folder}\n")
    assert "Checked" in same_commit_as_outside(sandbox, project, "echo 1 > b")
    script = f"cat ~/{folder}/diary"
    assert attempted(sandbox(project), script).exit_code == 1 and on_host(script, project) == "dear"


def test_hooks_that_hold_on_one_branch_run_too(sandbox, project, home):
    write(home / "hooks/commit-msg", '#!/bin/sh\necho Checked >> "$1"\n').chmod(0o755)
    write(home / ".gitconfig", '[includeIf "onbranch:main"]\npath = .on-main\n')
    write(home / ".on-main", "[core]\nhooksPath = ~/hooks\n")
    assert "Checked" in same_commit_as_outside(sandbox, project, "echo 1 > b")


@pytest.mark.parametrize("name", ["settings", "more", "message"])
def test_global_settings_that_are_kept_in_the_workspace_are_protected(sandbox, project, home, name):
    write(project / "settings", f'[include]\npath = "{project}/more"\n')
    write(project / "more", f'[commit]\ntemplate = "{project}/message"\n')
    write(project / "message", "Why:\n")
    (home / ".gitconfig").symlink_to(project / "settings")
    before, box = (project / name).read_text(), sandbox(project)
    for script in (f"echo >> {name}", f"ln -sf elsewhere {name}"):
        assert attempted(box, script).denials
        assert (project / name).read_text() == before
    on_host(f"echo >> {name}", project)
    assert (project / name).read_text() != before


def test_a_link_that_a_sandbox_could_have_planted_brings_no_file(sandbox, project, home, outside):
    (project / "message").symlink_to(outside / "f")
    write(home / ".gitconfig", f'[commit]\ntemplate = "{project}/message"\n')
    script = 'cat "$(git config commit.template)"'
    assert attempted(sandbox(project), script).stdout == "" and on_host(script, project) == "keep"


def test_settings_that_include_themselves_still_let_a_sandbox_start(sandbox, project, home):
    write(
        home / ".gitconfig", "[user]\nname = Me\n[include]\npath = .gitconfig\npath = .gitconfig\npath = .gitconfig\n"
    )
    assert sandbox(project).run("git -C / config user.name").stdout == "Me\n"


def test_a_link_that_a_sandbox_could_have_planted_brings_no_hooks(sandbox, project, home, outside):
    write(outside / "pre-commit", "#!/bin/sh\n").chmod(0o755)
    (project / "hooks").symlink_to(outside)
    write(home / ".gitconfig", f'[core]\nhooksPath = "{project}/hooks"\n')
    assert attempted(sandbox(project), "cat hooks/f").exit_code == 1 and on_host("cat hooks/f", project) == "keep"


@pytest.fixture
def signing_key(home):
    on_host("mkdir .ssh; ssh-keygen -q -t ed25519 -N '' -f .ssh/key", home)
    write(home / ".gitconfig", "[commit]\ngpgSign = true\n[gpg]\nformat = ssh\n[user]\nsigningKey = ~/.ssh/key.pub\n")
    return home / ".ssh/key"


def commit(project, *flags, git="git"):
    return kidglove("run", "--git", "commit", *flags, "-c", f"{git} commit --allow-empty -m second", cwd=project)


def is_signed(project):
    return "gpgsig" in on_host("git cat-file commit HEAD", project)


def test_a_commit_that_cannot_be_signed_fails_and_says_how_to_go_on(project, signing_key):
    refused, unsigned = commit(project), "git -c commit.gpgsign=false"
    assert refused.returncode == 128 and f"{unsigned} commit" in refused.stderr
    assert on_host("git rev-list --count HEAD", project) == "1\n"
    assert commit(project, git=unsigned).returncode == 0 and not is_signed(project)
    assert commit(project, "--read", signing_key, "--read", f"{signing_key}.pub").returncode == 0 and is_signed(project)


@pytest.mark.skipif(IS_ROOT, reason="an SSH agent turns away root's sandbox, which runs as another user")
def test_an_agent_signs_with_a_key_that_stays_outside(project, signing_key, tmp_path_factory, monkeypatch):
    address = str(tmp_path_factory.mktemp("agent") / "s")
    monkeypatch.setenv("SSH_AUTH_SOCK", address)
    with subprocess.Popen(["ssh-agent", "-Da", address], stdout=subprocess.PIPE) as agent:
        try:
            agent.stdout.readline()
            on_host(f"ssh-add -q {signing_key}", project)
            signed = commit(project, "--read", f"{signing_key}.pub", "--read", address, "--env", "SSH_AUTH_SOCK")
        finally:
            agent.terminate()
    assert signed.returncode == 0 and is_signed(project), signed.stderr


def test_a_commit_that_gpg_cannot_sign_says_so(sandbox, project, home):
    write(home / ".gitconfig", "[commit]\ngpgSign = true\n")
    result = sandbox(project, filesystem=COMMIT).run("git commit --allow-empty -m second")
    assert (result.exit_code, [each.target for each in result.denials]) == (128, ["the signing key"])


@pytest.fixture
def git_lfs(project, monkeypatch):
    """The project keeps `big.bin` in Git LFS."""
    monkeypatch.setenv("PATH", f"{os.environ['PATH']}:{PEERS}/git-lfs/bin")
    if not shutil.which("git-lfs"):
        missing(f"Git LFS: micromamba create -p {PEERS}/git-lfs -c conda-forge --no-deps git-lfs")
    on_host("git lfs install; git lfs track '*.bin'; echo one > big.bin; git add -A; git commit -qm big", project)


def test_lfs_stores_a_pointer_and_restores_the_content(sandbox, project, git_lfs):
    assert "+oid sha256:" in same_commit_as_outside(sandbox, project, "echo two > big.bin")
    assert sandbox(project, filesystem=COMMIT).run("rm big.bin; git restore big.bin; cat big.bin").stdout == "two\n"
    assert on_host("rm big.bin; git restore big.bin; cat big.bin", project) == "two\n"


@pytest.mark.parametrize("mode", ["workspace-write", "read-only"])
def test_lfs_can_compare_files_while_the_history_is_read_only(sandbox, project, git_lfs, mode):
    folder = project.rename(project.with_name("a [b]*"))
    write(folder / "big.bin", "two\n")
    ask = "git status --short && git diff"
    result = sandbox(folder, sandbox=mode).run(ask)
    assert (result.stdout, result.denials) == (on_host(ask, folder), []), result.stderr
