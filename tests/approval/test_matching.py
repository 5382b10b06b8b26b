"""The syntax of rules, and matching."""

import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from kidglove import Policy, PolicyError
from kidglove.approval.matching import granting, joined
from kidglove.approval.shell.script import GAP, Several, Split


@pytest.mark.parametrize(
    ("rule", "matching", "others"),
    [
        ("ls *", [["ls"], ["ls", "-l", "a"]], [["lsof"], ["ls -l"]]),
        ("ls:*", [["ls"], ["ls", "-l"]], [["lsof"]]),
        ("ls*", [["ls"], ["lsof", "-i"]], [["als"]]),
        ("git  status", [["git", "status"]], [["git", "status", "-s"], ["git"]]),
        ("git * main", [["git", "push", "a", "main"]], [["git", "main"], ["git", "a", "b main"]]),
        ("rm '*'", [["rm", "*"]], [["rm", "a"], ["rm"]]),
        ("rm \\*", [["rm", "*"]], [["rm", "a"]]),
        ('echo "a \\"b;" \'\'', [["echo", 'a "b;', ""]], [["echo", "a", '"b;', ""]]),
        ("npm run test:unit*", [["npm", "run", "test:unit:a"]], [["npm", "run", "test"]]),
    ],
)
def test_rule_syntax(rule, matching, others):
    assert [words for words in matching + others if granting(rule).matches(joined(words))] == matching


@pytest.mark.parametrize("rule", ["", " ", "''", "a 'b", "a && b", "a | sh", "a > b", "Bash(ls *)", "a\0", "a" * 5000])
def test_a_rule_that_could_never_match_is_refused(rule):
    with pytest.raises(PolicyError, match="deny"):
        Policy(commands={"deny": [rule]})


@pytest.mark.parametrize("char", "\N{NO-BREAK SPACE}\N{EM SPACE}\N{IDEOGRAPHIC SPACE}\N{ZERO WIDTH SPACE}\f")
def test_a_character_that_cannot_be_seen_must_be_quoted(char):
    with pytest.raises(PolicyError, match=f"U\\+{ord(char):04X}"):
        Policy(commands={"deny": [f"git{char}push *"]})
    assert granting(f"cat 'é{char}b' é").matches(joined(["cat", f"é{char}b", "é"]))


RULES = st.lists(st.text("ab*", min_size=1, max_size=3), min_size=1, max_size=4)
WORDS = st.lists(st.text("ab", max_size=3), min_size=1, max_size=4)


@given(RULES, WORDS)
def test_matching_agrees_with_a_regular_expression(rule, words):
    open_ended = len(rule) > 1 and not rule[-1].strip("*")
    pattern = " ".join(rule[:-1] if open_ended else rule).replace("*", ".*") + "( .*)?" * open_ended
    expected = bool(re.fullmatch(pattern, " ".join(words)))
    matcher = granting(" ".join(rule))
    assert matcher.matches(joined(words)) == matcher.could_match(words) == expected


@given(WORDS.filter(lambda words: words[0]), st.data())
def test_hiding_part_of_a_command_never_rules_out_a_match(words, data):
    rule = granting(" ".join(f"'{word}'" for word in words))
    first = data.draw(st.integers(0, len(words) - 1))
    last = data.draw(st.integers(first, len(words)))
    assert rule.could_match([*words[:first], words[first][:1] + GAP, *words[first + 1 :]])
    for kind in (Split, Several):
        assert rule.could_match([*words[:first], kind(GAP), *words[last:]])


def test_many_wildcards_do_not_backtrack():
    rule = granting("a" + "*a" * 1000 + "*b")
    assert not rule.matches(joined(["a" * 1_000_000]))
    assert not rule.could_match(["a" * 1_000_000 + GAP + "c"])
