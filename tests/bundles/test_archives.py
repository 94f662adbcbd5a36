"""What goes into an archive, and how it reaches a machine that shares no disk."""

import os
import random
import shutil
import subprocess
import tarfile

import fsspec
import pytest

from mulligan.backends.registry import InstalledBackends
from mulligan.bundles.archives import list_contents, pack
from mulligan.bundles.contents import choose_contents
from mulligan.bundles.store import one_per_archive
from mulligan.bundles.wrapper import wrap_command
from mulligan.engine.bundle_snapshots import describe
from mulligan.model.errors import InputError
from mulligan.model.jobs import Bundle, PlanSource
from mulligan.spec.plans import load_plan


@pytest.fixture
def packed(project, tmp_path):
    return lambda **keys: pack(Bundle(**keys), str(project.path), str(tmp_path / "archives"))


def files(archive):
    with tarfile.open(archive) as tar:
        return {member.name for member in tar if not member.isdir()}


def chosen_files(path):
    return {entry.name for entry in choose_contents(Bundle(), str(path)).entries if not entry.is_directory}


def listed_by_git(path):
    """Make the directory a repository, and return the files that git would add to it."""
    git = ["git", "-c", "core.excludesFile=/dev/null", "-C", path]
    subprocess.run([*git, "init", "-q"], check=True)
    return set(subprocess.check_output([*git, "ls-files", "-zo", "--exclude-standard"], text=True).split("\0")[:-1])


def test_it_leaves_out_what_git_does(project, packed):
    project.write(".gitignore", "*.log\n!keep.log\n/top\nbuild/\ndocs/**/*.pdf\n!build/x\n")
    project.write("app/.gitignore", "!mine.log\nlocal*\n")
    for name in [
        "a.log",
        "keep.log",
        "top",
        "build/x",
        "docs/a/b.pdf",
        "docs/c",
        "é\n",
        "app/top",
        "app/mine.log",
        "app/b.log",
        "app/local1",
        "app/build/y",
    ]:
        project.write(name)
    project.write(".git/info/exclude", "c")
    listed = listed_by_git(project.path)
    assert files(packed()) == listed
    assert files(packed(root="app")) == {name.removeprefix("app/") for name in listed if name.startswith("app/")}
    assert files(packed(root="build")) == {"x"}


GLOBS = r"""
    * ** *** */ **/ ? a a/ /a a/* a/** a/**/ a/**/b **/b */b a** *.log ./a a//b / [ a\ \#x \!y \[z] é ?? #x
    [z] [a-b] [!a] [^a-c] [z-a] [[:alpha:]] [[:nope:]] []a] [a\-c] a[/]b ! !a !a/ !b !a/b !*/ !a/* !*.log
"""
PATTERNS = [*GLOBS.split(), "b c", r"b\ c", "a  ", " a", "a\r"]


@pytest.mark.slow
def test_every_kind_of_pattern_means_what_it_does_to_git(project):
    rng = random.Random(0)
    cases = [
        ["a/", "!b"],
        ["*", "!b"],
        ["*/", "!a"],
        *([pattern] for pattern in PATTERNS),
        *(rng.sample(PATTERNS, 3) for _ in range(60)),
    ]
    for number, case in enumerate(cases):
        for name in ["a/b/a", "a/a.log", "a/a/b/é", "b/a/z", "b/b", "b c", "#x", "!y", "[z]"]:
            project.write(f"{number}/{name}")
        (project.path / f"{number}/.gitignore").write_bytes(os.fsencode("\n".join([*case, ""])))
    outside_a_repository = chosen_files(project.path)
    listed = listed_by_git(project.path)
    assert chosen_files(project.path) == outside_a_repository
    differences = listed ^ outside_a_repository
    assert [(cases[int(name.partition("/")[0])], name) for name in differences] == []


def test_what_is_brought_back_from_an_ignored_directory_still_obeys_the_other_patterns(project, packed):
    project.write(".gitignore", "build/\n*.log")
    for name in ["build/deep/tool", "build/deep/private.log", "gen/code", "gen/old.tmp"]:
        project.write(name)
    archive = packed(exclude=("!build/", "gen", "*.tmp"), extra=("gen",))
    assert files(archive) == {".gitignore", "build/deep/tool", "gen/code"}


def test_without_git_a_bundle_is_refused_only_if_it_has_patterns(project, packed, monkeypatch):
    monkeypatch.setenv("PATH", str(project.path / "absent"))
    monkeypatch.setenv("XDG_CONFIG_HOME", str(project.path / "absent"))
    project.write("private.log")
    assert files(packed()) == {"private.log"}
    project.write(".gitignore", "*.log")
    with pytest.raises(InputError, match=r"it takes git to read .*\.gitignore"):
        packed()


def test_an_inner_repository_and_a_worktree_have_their_own_ignores(project, packed):
    project.write(".gitignore", "*.json")
    project.write("inner/.git", "gitdir: ../.git/worktrees/inner\n")
    project.write(".git/worktrees/inner/commondir", "../..\n")
    project.write(".git/info/exclude", "secret")
    for name in ["a.json", "inner/b.json", "inner/secret", "conda/conda-meta/history"]:
        project.write(name)
    assert files(packed()) == {".gitignore", "inner/b.json"}


@pytest.mark.parametrize("extra", ["shared", "shared/lib.py"])
def test_an_extra_replaces_a_link_to_a_directory(project, packed, extra):
    project.write("../outside/lib.py")
    (project.path / "shared").symlink_to("../outside")
    (project.path / "top").symlink_to(project.path)
    with tarfile.open(packed(extra=(extra,))) as tar:
        assert {member.name: member.linkname for member in tar if not member.isdir()} == {
            "shared/lib.py": "",
            "top": ".",
        }


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"extra": ("../outside/data",)}, 'would both be at "data"'),
        ({"extra": ("data/x",), "link": ("data",)}, 'both "extra" and "link"'),
        ({"link": ("shared/out/",)}, 'name it in place of "shared/out/"'),
    ],
)
def test_two_things_cannot_have_one_place(project, packed, keys, message):
    project.write("data/x")
    project.write("../outside/data")
    (project.path / "shared").symlink_to("../outside")
    with pytest.raises(InputError, match=message):
        packed(**keys)


def test_files_that_change_while_they_are_packed(project, packed, monkeypatch):
    first, second, add = project.write("a", "text"), project.write("b"), tarfile.TarFile.addfile
    monkeypatch.setattr(tarfile.TarFile, "addfile", lambda *given: second.unlink(missing_ok=True) or add(*given))
    assert files(packed()) == {"a"}
    monkeypatch.setattr(tarfile.TarFile, "addfile", lambda *given: first.write_text("") or add(*given))
    with pytest.raises(InputError, match="a shrank while"):
        packed()


def test_a_check_describes_each_archive_once_and_refuses_what_a_run_would(project):
    project.write("shelf/old.tar.gz")
    project.jobs({"a": {"run": "true"}, "b": {"run": "true", "bundle": {"install": "true"}}}, bundle={"store": "shelf"})
    [line] = describe(load_plan(PlanSource(str(project.path), "jobs.yaml"), InstalledBackends()))
    assert line.startswith("Bundle of .: 1 file,")
    (project.path / "weights").write_bytes(os.urandom(100_000))
    [bundle] = one_per_archive([Bundle(travels=True), Bundle()])
    with pytest.raises(InputError, match='Give it a "store"'):
        list_contents(bundle, str(project.path))


def test_excludes_extras_and_links(project, packed, tmp_path):
    project.write(".gitignore", "*.cfg\ngen/")
    for name in [
        "a.py",
        "a.cfg",
        "b.cfg",
        "docs/x",
        "gen/y",
        "data/z",
        "env/pyvenv.cfg",
        "env/bin/x",
        "__pycache__/a.pyc",
    ]:
        project.write(name)
    project.write("../lib/shared.py")
    (project.path / "loop").symlink_to(".")
    archive = packed(exclude=("docs", ".*", "!a.cfg"), extra=("gen", "../lib"), link=("data",))
    assert files(archive) == {"a.py", "a.cfg", "gen/y", "lib/shared.py", "loop"}


def test_the_name_depends_only_on_the_contents(project, packed):
    code = project.write("code.py", "1")
    first = packed()
    os.utime(code, (0, 0))
    assert packed() == first
    code.write_text("2")
    assert packed() != first


@pytest.fixture
def elsewhere(project, packed, tmp_path):
    """Runs a command with only the few tools that the docs name."""
    tools = tmp_path / "tools"
    tools.mkdir()
    for tool in ["sh", "tar", "gzip", "mktemp", "mkdir", "base64", "cat", "rm", "sha256sum", "cut"]:
        if found := shutil.which(tool):
            (tools / tool).symlink_to(found)
    project.write("note", "hello")

    def run(**keys):
        text = wrap_command("cat note", ".", Bundle(**keys), str(project.path), packed(**keys), None)
        shutil.rmtree(tmp_path / "archives")
        env = {"PATH": str(tools), "TMPDIR": str(tmp_path)}
        return subprocess.run(["sh", "-c", text], cwd=tools, env=env, capture_output=True, text=True)

    return run


def test_a_small_one_travels_with_the_command_and_a_large_one_needs_a_store(project, elsewhere):
    assert elsewhere(travels=True).stdout == "hello"
    (project.path / "weights").write_bytes(os.urandom(100_000))
    with pytest.raises(InputError, match=r'Give it a "store".*weights'):
        elsewhere(travels=True)
    assert elsewhere(travels=True, store="shelf").stdout == elsewhere(travels=True, store="shelf").stdout == "hello"
    assert len(os.listdir(project.path / "shelf")) == 1


def test_any_fsspec_url_is_a_store(project, packed):
    project.write("note")
    archive = packed(store="memory://bucket/code")
    with open(archive, "rb") as local:
        assert fsspec.filesystem("memory").cat(f"bucket/code/{os.path.basename(archive)}") == local.read()
    with pytest.raises(InputError, match="Cannot store the bundle in nonsense://x"):
        packed(store="nonsense://x")


@pytest.mark.parametrize(("scheme", "tool", "start"), [("s3", "aws", "s3 cp"), ("gs", "gcloud", "storage cat")])
def test_cloud_stores_are_read_by_their_own_tools(project, elsewhere, monkeypatch, scheme, tool, start):
    monkeypatch.setattr(
        "mulligan.bundles.archives._upload", lambda archive, _: shutil.copy(archive, project.path.parent / "object")
    )
    assert "Give the bundle a fetch command" in elsewhere(store=f"{scheme}://bucket").stderr
    project.write(
        f"../tools/{tool}", f'#!/bin/sh\ncase "$*" in "{start} {scheme}://bucket/"*) cat "$TMPDIR/object";; esac'
    )
    assert elsewhere(store=f"{scheme}://bucket").stdout == "hello"


def test_what_fetch_brings_is_checked(elsewhere):
    assert elsewhere(store="shelf", fetch='cat "$MULLIGAN_BUNDLE_URL"').stdout == "hello"
    wrong = elsewhere(store="shelf", fetch="echo something else")
    assert wrong.returncode
    assert not wrong.stdout


@pytest.mark.parametrize(
    ("bundle", "keys", "message"),
    [
        ("absent", {}, 'no directory "absent"'),
        ({"exlude": "x"}, {}, 'Did you mean "exclude"'),
        ({"extra": "absent"}, {}, "does not exist"),
        ({"link": "../x"}, {}, "not inside the bundle"),
        ({"link": ["out/logs/", "out/"]}, {}, '"out/logs/" is already linked'),
        ({"fetch": "cat x"}, {}, 'Add "store"'),
        ({"store": "sftp://me:hunter2@127.0.0.1/x"}, {}, r"me:\.\.\.@.* has a secret"),
        ("sub", {"run": None, "script": "jobs.yaml"}, "outside the bundle"),
    ],
)
def test_mistakes(project, bundle, keys, message):
    project.write("sub/x")
    project.jobs({"a": {"run": "true", **keys}}, bundle=bundle)
    with pytest.raises(InputError, match=rf"jobs.yaml:\d+: .*{message}"):
        load_plan(PlanSource(str(project.path), "jobs.yaml"), InstalledBackends())


def test_tracked_files_are_kept_and_the_global_ignore_file_is_read(project, packed, monkeypatch):
    project.write("../config/git/ignore", "*.swp")
    monkeypatch.setenv("XDG_CONFIG_HOME", str(project.path.parent / "config"))
    monkeypatch.setenv("GIT_CONFIG_GLOBAL", os.devnull)
    project.write(".gitignore", "build/")
    for name in ["a.swp", "build/tracked", "build/other"]:
        project.write(name)
    assert files(packed()) == {".gitignore"}
    listed_by_git(project.path)
    subprocess.run(["git", "-C", project.path, "add", "--force", "build/tracked"], check=True)
    assert files(packed()) == {".gitignore", "build/tracked"}


def test_credentials_are_left_out_unless_named_and_check_says_so(project, packed):
    secret = [".aws/credentials", ".env", ".netrc", "deep/.env.local", "id_rsa", "key.pem"]
    harmless = {".env.example", "id_rsa.pub", "secrets/code.py", "answers.key"}
    for name in [*secret, *harmless, ".mulligan-kept/x"]:
        project.write(name)
    project.write("ca.pem", "-----BEGIN CERTIFICATE-----")
    project.write("account.json", '{"private_key": "-----BEGIN PRIVATE KEY-----"}')
    (project.path / "settings").symlink_to(".env")
    assert files(packed()) == {*harmless, "ca.pem"}
    assert files(packed(extra=(".env", "deep"))) == {*harmless, "ca.pem", ".env"}
    project.jobs({"a": {"run": "true"}}, bundle=True)
    said = " ".join(project("check", "jobs.yaml").stdout.split())
    assert "as credentials: .aws, .env, .netrc, account.json, deep/.env.local, id_rsa, key.pem, settings." in said


def test_token_files_are_credentials(project, packed):
    for name in [".hf_token", "token.json", "me_accessKeys.csv", "terraform.tfstate.backup", "tokenizer.json"]:
        project.write(name)
    assert files(packed()) == {"tokenizer.json"}


def test_archives_are_private(project, packed):
    project.write("code")
    archive = packed(store="shelf")
    assert {os.stat(path).st_mode & 0o777 for path in [archive, *project.path.glob("shelf/*")]} == {0o600}


def test_an_unchanged_tree_is_not_read_again(project, packed, monkeypatch):
    monkeypatch.setattr("mulligan.bundles.archives._FILE_TIME_RESOLUTION_NS", 0)
    code = project.write("code.py", "1")
    first = packed()
    with monkeypatch.context() as patch:
        patch.delattr("tarfile.open")
        assert packed() == first
    code.write_text("22")
    assert packed() != first
