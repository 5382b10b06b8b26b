from fnmatch import fnmatchcase

import pytest
from hypothesis import given
from hypothesis import strategies as st

from kidglove.network.request_paths import RequestPath, glob_matches, normalise_path


@pytest.mark.parametrize(
    ("path", "normalised"),
    [("/a/./b/../c", "/a/c"), ("/%61/%2e%2E/b%2f", "/b%2F"), ("/../..", "/"), ("/a//b/.", "/a//b/")],
)
def test_normalising(path, normalised):
    assert normalise_path(path) == normalised


@pytest.mark.parametrize("path", ["", "*", "/a b", "/a#b", "/\0", "/é", "/%", "/%%32%65", "/%" + "25" * 30_000])
def test_malformed_paths_are_refused(path):
    with pytest.raises(ValueError):
        RequestPath(path)


@pytest.mark.parametrize("step", ["../", "%2e%2e/", "..%2f", "%252e%252e%252f", "..\\", "..%5c", "..;x/", "%2f..%2f"])
def test_no_reading_leaves_an_allowed_folder_or_enters_a_denied_one(step):
    path = RequestPath(f"/ok/{step}admin")
    assert not path.surely_matches(["/ok/*"])
    assert path.may_match(["/admin"])


@pytest.mark.parametrize("path", ["/push%3f/fetch", "/push%23/fetch", "/push%00/fetch"])
def test_a_suffix_cannot_be_cut_off(path):
    assert not RequestPath(path).surely_matches(["*/fetch"])


@pytest.mark.parametrize(
    ("pattern", "path"),
    [("/ok/*", "/ok/a%2Fb;v=1//c%20d"), ("/@a%2fb", "/@a%2Fb"), ("/é/*", "/%c3%a9/x"), ("*/x", "/a/b/x")],
)
def test_honest_paths_match(pattern, path):
    assert RequestPath(path).surely_matches([pattern])


def test_only_a_denial_ignores_case_and_a_trailing_slash():
    for path in map(RequestPath, ["/ADMIN", "/admin/", "//admin"]):
        assert path.may_match(["/admin"])
        assert path.may_match(["/Admin/*"])
        assert not path.surely_matches(["/admin"])
    assert not RequestPath("/administer").may_match(["/admin", "/admin/*", "/*;id=*"])


@given(st.text("ab/*", max_size=7), st.text("ab/", max_size=7))
def test_globs_agree_with_fnmatch(glob, text):
    assert glob_matches(glob, text) == fnmatchcase(text, glob)


def test_globs_do_not_backtrack():
    assert not glob_matches("*a" * 100 + "*b*", "a" * 100_000)


@given(st.lists(st.sampled_from([*"/a.;\\", "..", "%2e", "%2f", "%25", "2e"]), max_size=8).map("".join))
def test_normalising_is_final_and_what_is_surely_matched_may_be(rest):
    normalised = normalise_path(f"/a/{rest}")
    assert normalise_path(normalised) == normalised
    path = RequestPath(normalised)
    assert path.may_match(["/a/*"]) or not path.surely_matches(["/a/*"])
